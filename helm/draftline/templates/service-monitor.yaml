{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "draftline.fullname" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "draftline.labelsWith" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "draftline.releaseLabels" . | nindent 6 }}
      app.kubernetes.io/component: headless
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # The alerts select this job, which would otherwise be named after the headless Service.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "draftline.fullname" . }}}
{{- end }}
