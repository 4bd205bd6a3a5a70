{{/* The release's own name. A pod's revision label adds 11 characters to it, and may have 63. */}}
{{- define "headrace.name" -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,51}$" .Release.Name) -}}
{{- fail "a release's name must begin with a letter, have no dot, and be at most 52 long" -}}
{{- end -}}
{{- .Release.Name -}}
{{- end -}}

{{- define "headrace.domain" -}}
{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{- define "headrace.selector" -}}
app.kubernetes.io/name: headrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "headrace.labels" -}}
{{ include "headrace.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
