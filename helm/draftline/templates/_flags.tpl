{{/* Every flag of `draftline serve` that a value sets, as a map. An unset one is empty. */}}
{{- define "draftline.flags" -}}
{{- $engine := .Values.engine }}
{{- $listen := .Values.listen }}
{{- $host := contains ":" $listen.host | ternary (printf "[%s]" $listen.host) $listen.host }}
model: {{ quote $engine.model }}
served-model-name: {{ quote $engine.servedModelName }}
draft-model: {{ quote $engine.draftModel }}
{{- /* YAML reads a bare off as false. */}}
speculation: {{ $engine.speculation | default "off" | quote }}
weights: {{ $engine.weights }}
draft-weights: {{ $engine.draftWeights }}
backend: {{ if include "draftline.gpus" . }}triton{{ else }}{{ $engine.backend }}{{ end }}
cpu-isa: {{ $engine.cpuIsa }}
deterministic: {{ $engine.deterministic }}
{{- range $key := list "tensorParallel" "kvBlocks" "kvCacheBits" "recurrentStates" "blockSize" "maxRunning" "maxWaiting" "promptBudget" "threads" "draftTableSeconds" }}
{{- /* Helm reads numbers as floats, and would print a million as 1e+06. */}}
{{ kebabcase $key }}: {{ if not (kindIs "invalid" (index $engine $key)) }}{{ index $engine $key | int | quote }}{{ end }}
{{- end }}
{{- $disk := index (include "draftline.caches" . | fromYaml) "disk-cache" }}
cache-dir: {{ with $disk }}{{ .path }}{{ end }}
cache-dir-size: {{ with $disk }}{{ .keepsPrefixes | ternary (include "draftline.blocksSize" .) "0" | quote }}{{ end }}
listen: "{{ $host }}:{{ $listen.grpc }}"
http-listen: {{ with $listen.http }}"{{ $host }}:{{ . }}"{{ end }}
health-listen: "{{ $host }}:{{ $listen.health }}"
metrics-listen: "{{ $host }}:{{ $listen.metrics }}"
drain-seconds: {{ .Values.lifecycle.drainSeconds | int | quote }}
stuck-seconds: {{ .Values.lifecycle.stuckSeconds | int | quote }}
log-level: {{ .Values.logLevel }}
otlp-endpoint: {{ quote .Values.otlpEndpoint }}
tls-cert: {{ if .Values.tls.secretName }}/etc/draftline/tls/tls.crt{{ end }}
tls-key: {{ if .Values.tls.secretName }}/etc/draftline/tls/tls.key{{ end }}
tls-client-ca: {{ if .Values.tls.clientCA.secretName }}/etc/draftline/client-ca/{{ .Values.tls.clientCA.key }}{{ end }}
auth-tokens: {{ if .Values.authTokens.secretName }}/etc/draftline/tokens/{{ .Values.authTokens.key }}{{ end }}
{{- end }}

{{- define "draftline.args" -}}
- serve
{{- range $flag, $value := include "draftline.flags" . | fromYaml }}
{{- if $value }}
- {{ kindIs "bool" $value | ternary (print "--" $flag) (print "--" $flag "=" $value) | quote }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
