{{- if .Values.prometheusRule.enabled }}
{{- $selector := printf `namespace=%q,job=%q` .Release.Namespace (include "draftline.fullname" .) }}
{{- $fewest := include "draftline.fewestReplicas" . | int }}
{{- $file := .Files.Get "files/alerts.yaml"
  | replace `job="draftline"` $selector
  | replace "for: 1800s" (printf "for: %ds" (int .Values.lifecycle.loadSeconds))
  | replace ">= 120" (printf ">= %d" (int .Values.lifecycle.stuckSeconds))
  | replace "}) < 1" (printf "}) < %d" $fewest)
  | fromYaml }}
{{- $rules := list }}
{{- range (first $file.groups).rules }}
{{- if not (has .alert $.Values.prometheusRule.disabled) }}
{{- $rules = append $rules (mergeOverwrite . (dict "labels" $.Values.prometheusRule.alertLabels)) }}
{{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "draftline.fullname" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "draftline.labelsWith" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  groups:
    - name: draftline
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
