# Where clients begin. It has only the brokers that are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "headrace.name" . | quote }}
  labels: {{- include "headrace.labels" . | nindent 4 }}
spec:
  selector: {{- include "headrace.selector" . | nindent 4 }}
  ports:
    - { name: kafka, port: 9092 }
    - { name: http, port: 9480 }
---
# A name for each broker.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "headrace.name" . }}-brokers
  labels: {{- include "headrace.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A broker may lead some partitions while it catches up on others, and hands them over as it stops.
  publishNotReadyAddresses: true
  selector: {{- include "headrace.selector" . | nindent 4 }}
  ports:
    - { name: kafka, port: 9092 }
    - { name: peers, port: 9093 }
    - { name: http, port: 9480 }
