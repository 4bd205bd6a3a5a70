{{- include "headrace.check" . -}}
{{- $v := .Values -}}
{{- $hotVolumeMiB := add $v.hot.sizeMiB 64 -}}
{{- $memoryMiB := add $v.memoryMiB (ternary $hotVolumeMiB 0 (empty $v.hot.pmemStorageClass)) -}}
{{- $resources := dict
  "requests" (dict "cpu" (toString $v.cpu) "memory" (printf "%dMi" $memoryMiB))
  "limits" (dict "memory" (printf "%dMi" $memoryMiB))
-}}
{{- $confined := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
{{- $ready := dict "path" "/ready" "port" "http" "scheme" (ternary "HTTP" "HTTPS" (empty $v.tlsSecret)) -}}
{{- $live := merge (dict "path" "/live") $ready -}}
{{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "headrace.selector" . | fromYaml)) -}}
{{- $secrets := dict "etcd" $v.etcd.tlsSecret "tls" $v.tlsSecret -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "headrace.name" . | quote }}
  labels: {{- include "headrace.labels" . | nindent 4 }}
spec:
  replicas: {{ int $v.brokers }}
  serviceName: {{ include "headrace.name" . }}-brokers
  # After an outage, brokers may wait for each other, so all must be started at once.
  podManagementPolicy: Parallel
  # A rolling update would then stop one broker while another is down. rollout.yaml takes its place.
  updateStrategy: { type: OnDelete, rollingUpdate: null }
  selector:
    matchLabels: {{- include "headrace.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "headrace.labels" . | nindent 8 }}
      annotations: {{ toJson $v.podAnnotations }}
    spec:
      terminationGracePeriodSeconds: {{ int $v.stopSeconds }}
      # Their variables could begin with HEADRACE_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- with $v.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $v.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ toJson $v.tolerations }}
      affinity:
        podAntiAffinity:
          {{- if eq $v.antiAffinity "required" }}
          requiredDuringSchedulingIgnoredDuringExecution: [{{ toJson $apart }}]
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - { weight: 100, podAffinityTerm: {{ toJson $apart }} }
          {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Or every start would open the broker's private files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      {{- if contains "sasl" $v.auth.mode }}
      initContainers:
        # A new folder brings its users to the cluster, unless that has them already.
        - name: first-user
          image: {{ quote $v.image }}
          command:
            - sh
            - -c
            - |
              said=`printenv PASSWORD | headrace user add --data-dir /data/broker -- "$FIRST_USER" 2>&1` && exit
              echo "$said"
              case $said in *" exists; "* | *" is part of a cluster"*) ;; *) exit 1 ;; esac
          env:
            - name: FIRST_USER
              value: {{ first $v.auth.superUsers | trimPrefix "User:" | replace "$" "$$" | quote }}
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: {{ quote $v.auth.passwordSecret }}, key: password }
          resources: {{ toJson $resources }}
          securityContext: {{ toJson $confined }}
          volumeMounts:
            - { name: data, mountPath: /data }
      {{- end }}
      containers:
        - name: broker
          image: {{ quote $v.image }}
          args:
            - serve
            {{- include "headrace.flags" . | trim | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: POD_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - name: NODE_NAME
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
            {{- with $v.etcd.userSecret }}
            - name: HEADRACE_ETCD_USER
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: username }
            - name: HEADRACE_ETCD_PASSWORD
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: password }
            {{- end }}
            {{- if $v.objectStoreSecret }}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: { name: {{ quote $v.objectStoreSecret }}, key: {{ . }} }
            {{- end }}
            {{- end }}
          ports:
            - { name: kafka, containerPort: 9092 }
            - { name: peers, containerPort: 9093 }
            - { name: http, containerPort: 9480 }
          # A broker that is recovering, catching up or waiting for its peers is live but not ready.
          startupProbe:
            httpGet: {{ toJson $live }}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div $v.startSeconds 2 }}
          readinessProbe:
            httpGet: {{ toJson $ready }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {{ toJson $live }}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          securityContext: {{ toJson $confined }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: hot, mountPath: /hot }
            - { name: scratch, mountPath: /tmp }
            {{- with $v.trainerSocketDir }}
            - { name: trainers, mountPath: {{ quote . }} }
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - { name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true }
            {{- end }}
            {{- end }}
      volumes:
        - { name: scratch, emptyDir: {} }
        {{- with $v.trainerSocketDir }}
        - { name: trainers, hostPath: { path: {{ quote . }}, type: Directory } }
        {{- end }}
        {{- if not $v.hot.pmemStorageClass }}
        # It counts against the container's memory, and outlasts the container but not the pod.
        - name: hot
          emptyDir: { medium: Memory, sizeLimit: {{ $hotVolumeMiB }}Mi }
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: { secretName: {{ quote $secret }}, defaultMode: 288 } # 0440
        {{- end }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $v.data.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote $v.data.size }} }
    {{- with $v.hot.pmemStorageClass }}
    - metadata: { name: hot }
      spec:
        accessModes: [ReadWriteOnce]
        storageClassName: {{ quote . }}
        resources:
          # A filesystem keeps some for itself.
          requests: { storage: {{ add $hotVolumeMiB (div $v.hot.sizeMiB 8) }}Mi }
    {{- end }}
