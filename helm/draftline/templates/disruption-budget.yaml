{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "draftline.fullname" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "draftline.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # A Pod that is loading or crashing has no streams to protect, and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "draftline.serverLabels" . | nindent 6 }}
{{- end }}
