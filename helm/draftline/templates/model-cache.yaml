{{- if and (eq .Values.modelCache.kind "persistent") (not .Values.modelCache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "draftline.claimName" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "draftline.labels" . | nindent 4 }}
  annotations:
    # It may hold an hour's download. A new release of the same name takes it over.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.modelCache.accessMode }}]
  {{- include "draftline.claimSize" . | nindent 2 }}
{{- end }}
