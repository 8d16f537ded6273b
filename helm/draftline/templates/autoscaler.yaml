{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
{{- $running := $scaling.runningRequests | default (mulf .Values.engine.maxRunning 0.75) -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "draftline.fullname" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "draftline.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "draftline.fullname" . }}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  # The larger answer wins. Alone, an empty queue would ask for the fewest replicas, however busy.
  metrics:
    - type: Pods
      pods:
        metric: {name: draftline_requests_waiting}
        target: {type: AverageValue, averageValue: {{ quote $scaling.waitingRequests }}}
    - type: Pods
      pods:
        metric: {name: draftline_requests_running}
        target: {type: AverageValue, averageValue: {{ quote $running }}}
  behavior:
    # A burst is over before a new replica has loaded.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Percent, value: 100, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
