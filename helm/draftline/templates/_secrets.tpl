{{/* The Secrets that a Pod reads, as maps from a folder of /etc/draftline to a Secret and its keys. */}}

{{- define "draftline.serverSecrets" -}}
{{- with .Values.tls.secretName }}
tls: {name: {{ quote . }}, keys: [tls.crt, tls.key]}
{{- end }}
{{- with .Values.tls.clientCA.secretName }}
client-ca: {name: {{ quote . }}, keys: [{{ quote $.Values.tls.clientCA.key }}]}
{{- end }}
{{- with .Values.authTokens.secretName }}
tokens: {name: {{ quote . }}, keys: [{{ quote $.Values.authTokens.key }}]}
{{- end }}
{{- end }}

{{- define "draftline.clientSecrets" -}}
{{- $test := .Values.test }}
{{- if and .Values.tls.secretName $test.ca.key }}
ca: {name: {{ $test.ca.secretName | default .Values.tls.secretName | quote }}, keys: [{{ quote $test.ca.key }}]}
{{- end }}
{{- if and .Values.tls.clientCA.secretName $test.clientCertificate.secretName }}
client: {name: {{ quote $test.clientCertificate.secretName }}, keys: [tls.crt, tls.key]}
{{- end }}
{{- if and .Values.authTokens.secretName $test.token.secretName }}
token: {name: {{ quote $test.token.secretName }}, keys: [{{ quote $test.token.key }}]}
{{- end }}
{{- end }}

{{/* Only the named keys: the test's Pod must not see the server's private key, or other tenants' tokens. */}}
{{- define "draftline.secretVolumes" -}}
{{- range $folder, $secret := . }}
- name: {{ $folder }}
  secret:
    secretName: {{ quote $secret.name }}
    defaultMode: 288 # 0440
    items:
      {{- range index $secret "keys" }}
      - {key: {{ quote . }}, path: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}

{{/* Whole folders, since the kubelet never updates a file that is mounted with subPath. */}}
{{- define "draftline.secretMounts" -}}
{{- range $folder, $_ := . }}
- {name: {{ $folder }}, mountPath: /etc/draftline/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}
