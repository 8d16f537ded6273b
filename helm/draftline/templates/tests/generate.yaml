{{- if .Values.test.enabled }}
{{- $secrets := include "draftline.clientSecrets" . | fromYaml -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "draftline.fullname" . }}-test
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "draftline.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    # It stays until the next test, so that its log can be read.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "draftline.podSettings" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: generate
      {{- include "draftline.containerSettings" . | nindent 6 }}
      args:
        - generate
        - Why is the sky blue?
        - --max-output-tokens=16
        - --address={{ include "draftline.host" . }}:{{ .Values.service.port }}
        {{- if .Values.tls.secretName }}
        - --tls
        - --server-name={{ .Values.test.serverName | default (include "draftline.host" .) }}
        {{- end }}
        {{- if $secrets.ca }}
        - --ca-cert=/etc/draftline/ca/{{ .Values.test.ca.key }}
        {{- end }}
        {{- if $secrets.client }}
        - --client-cert=/etc/draftline/client/tls.crt
        - --client-key=/etc/draftline/client/tls.key
        {{- end }}
        {{- if $secrets.token }}
        - --token-file=/etc/draftline/token/{{ .Values.test.token.key }}
        {{- end }}
      env:
        - {name: HOME, value: /tmp}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: 1, memory: 2Gi}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- with $secrets }}{{ include "draftline.secretMounts" . | trim | nindent 8 }}{{ end }}
  volumes:
    - name: tmp
      emptyDir: {}
    {{- with $secrets }}{{ include "draftline.secretVolumes" . | trim | nindent 4 }}{{ end }}
{{- end }}
