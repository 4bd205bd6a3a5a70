{{/* Refuse now what a broker would refuse once it had been scheduled. */}}
{{- define "headrace.check" -}}
{{- $v := .Values -}}
{{- if not $v.image -}}
{{- fail "set image to one that you have built from Headrace's Dockerfile" -}}
{{- else if not $v.etcd.endpoints -}}
{{- fail "set etcd.endpoints, like {http://etcd:2379}" -}}
{{- else if not (or $v.auth.mode $v.auth.allowUnauthenticated) -}}
{{- fail "any pod could read and delete everything; set auth.mode, or auth.allowUnauthenticated=true" -}}
{{- else if and (contains "sasl" $v.auth.mode) (not $v.auth.passwordSecret) -}}
{{- fail "sasl needs a first user; set auth.passwordSecret" -}}
{{- else if and (contains "mtls" $v.auth.mode) (not $v.tlsSecret) -}}
{{- fail "mtls needs certificates; set tlsSecret" -}}
{{- else if and (contains "oauth" $v.auth.mode) (not (and $v.settings.oauth_issuer $v.settings.oauth_audience $v.settings.oauth_jwks)) -}}
{{- fail "oauth needs settings.oauth_issuer, settings.oauth_audience and settings.oauth_jwks" -}}
{{- else if and $v.trainerSocketDir (ne $v.antiAffinity "required") -}}
{{- fail "two brokers on a node would share one socket; with trainerSocketDir, set antiAffinity=required" -}}
{{- else if and $v.etcd.clientCertificate (not $v.etcd.tlsSecret) -}}
{{- fail "etcd.clientCertificate needs etcd.tlsSecret" -}}
{{- else if and $v.etcd.tlsSecret (contains "http://" (join "," $v.etcd.endpoints)) -}}
{{- fail "etcd.tlsSecret is for TLS; give etcd.endpoints as https://HOST:PORT" -}}
{{- end -}}
{{- end -}}

{{/* A broker's settings, as a list of flags. */}}
{{- define "headrace.flags" -}}
{{- $v := .Values -}}
{{- $name := include "headrace.name" . -}}
{{- $domain := include "headrace.domain" . -}}
{{- $pod := printf "$(POD_NAME).%s-brokers.%s" $name $domain -}}
{{- $placed := dict "node_id" "$(POD_INDEX)" "advertised_address" $pod "peer_address" (printf "%s:9093" $pod) -}}
{{- $own := dict
  "data_dir" "/data/broker"
  "hot_dir" "/hot"
  "hot_size" (printf "%dMiB" (int $v.hot.sizeMiB))
  "port" 9092
  "http_port" 9480
  "shards" 1
  "etcd" $v.etcd.endpoints
  "etcd_prefix" ($v.etcd.prefix | default (printf "/headrace/%s/%s" .Release.Namespace $name))
  "etcd_ca" (ternary "/secrets/etcd/ca.crt" "off" (not (empty $v.etcd.tlsSecret)))
  "etcd_cert" (ternary "/secrets/etcd/tls.crt" "off" $v.etcd.clientCertificate)
  "etcd_key" (ternary "/secrets/etcd/tls.key" "off" $v.etcd.clientCertificate)
  "auth" ($v.auth.mode | default "off")
  "allow_unauthenticated" $v.auth.allowUnauthenticated
  "super_users" $v.auth.superUsers
  "tls_cert" (ternary "/secrets/tls/tls.crt" "off" (not (empty $v.tlsSecret)))
  "tls_key" (ternary "/secrets/tls/tls.key" "off" (not (empty $v.tlsSecret)))
  "tls_client_ca" (ternary "/secrets/tls/ca.crt" "off" (contains "mtls" $v.auth.mode))
-}}
{{- with $v.trainerSocketDir -}}
{{- $_ := set $own "local_socket" (printf "%s/feed.sock" .) -}}
{{- end -}}
{{- range $key, $_ := $v.settings -}}
{{- if or (hasKey $own $key) (hasKey $placed $key) -}}
{{- fail (printf "the chart sets %s itself; take it out of settings, and see values.yaml" $key) -}}
{{- else if has $key (list "object_access_key" "object_secret_key" "object_session_token") -}}
{{- fail (printf "%s would show in the pod's command; use objectStoreSecret" $key) -}}
{{- else if has $key (list "etcd_user" "etcd_password") -}}
{{- fail (printf "%s would show in the pod's command; use etcd.userSecret" $key) -}}
{{- end -}}
{{- end -}}
{{- $all := mustMergeOverwrite (dict "replication_factor" (min 3 $v.brokers)) (deepCopy $v.settings) $own -}}
{{- $service := printf "%s.%s" $name .Release.Namespace -}}
{{- $hosts := list $name $service (printf "%s.svc" $service) (printf "%s.%s" $name $domain) -}}
{{- $given := $v.settings.allowed_hosts | default list -}}
{{- $_ := set $all "allowed_hosts" (concat $hosts (ternary $given (list $given) (kindIs "slice" $given))) -}}
{{- if not (hasKey $all "rack") -}}
{{- $_ := set $placed "rack" "$(NODE_NAME)" -}}
{{- end -}}
{{- range $key, $value := $placed }}
- {{ printf "--set=%s=%s" $key $value | quote }}
{{- end -}}
{{- range $key, $value := $all -}}
{{- /* toJson keeps a large number from becoming 1e+06, and $$ keeps Kubernetes from expanding $(X). */ -}}
{{- $text := toJson $value -}}
{{- if kindIs "string" $value }}{{ $text = $value }}{{ else if kindIs "slice" $value }}{{ $text = join "," $value }}{{ end }}
- {{ printf "--set=%s=%s" $key $text | replace "$" "$$" | quote }}
{{- end -}}
{{- end -}}
