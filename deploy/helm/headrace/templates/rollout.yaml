# What replaces the brokers' pods after an upgrade. headrace_broker/app/rollout.py says why
# Kubernetes cannot. It may touch this release's pods and nothing else.
{{- $v := .Values }}
{{- $brokers := include "headrace.name" . }}
{{- $name := printf "%s-rollout" $brokers }}
{{- $selector := dict "app.kubernetes.io/name" "headrace-rollout" "app.kubernetes.io/instance" $brokers }}
{{- $labels := merge (dict "app.kubernetes.io/managed-by" .Release.Service) $selector }}
{{- $pods := list }}
{{- range until (int $v.brokers) }}{{ $pods = append $pods (printf "%s-%d" $brokers .) }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata: { name: {{ $name }}, labels: {{ toJson $labels }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: {{ $name }}, labels: {{ toJson $labels }} }
rules:
  - { apiGroups: [apps], resources: [statefulsets], resourceNames: [{{ quote $brokers }}], verbs: [get] }
  - { apiGroups: [""], resources: [pods], resourceNames: {{ toJson $pods }}, verbs: [get, delete] }
  - { apiGroups: [""], resources: [pods/eviction], resourceNames: {{ toJson $pods }}, verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: {{ $name }}, labels: {{ toJson $labels }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }} }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: {{ $name }}, labels: {{ toJson $labels }} }
spec:
  replicas: 1
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # It has nothing to save.
      terminationGracePeriodSeconds: 1
      {{- with $v.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ toJson $v.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: rollout
          image: {{ quote $v.image }}
          command: [python, -m, headrace_broker.app.rollout]
          args:
            - https://kubernetes.default.svc
            - /var/run/secrets/kubernetes.io/serviceaccount
            - {{ quote $brokers }}
          resources:
            requests: { cpu: 10m, memory: 128Mi }
            limits: { memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
