{{- define "draftline.name" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* Short enough for a Service's name once -headless is added. */}}
{{- define "draftline.fullname" -}}
{{- $name := include "draftline.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | replace "." "-" | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "draftline.host" -}}
{{ include "draftline.fullname" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "draftline.releaseLabels" -}}
app.kubernetes.io/name: {{ include "draftline.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "draftline.labels" -}}
{{ include "draftline.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The component keeps the test's Pod out of the Services and the disruption budget. */}}
{{- define "draftline.serverLabels" -}}
{{ include "draftline.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* Takes the root and a map of further labels, which win. */}}
{{- define "draftline.labelsWith" -}}
{{ mergeOverwrite (include "draftline.labels" (first .) | fromYaml) (last . | default dict) | toYaml }}
{{- end }}
