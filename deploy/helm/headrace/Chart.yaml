apiVersion: v2
name: headrace
description: A replicated Headrace cluster, on an etcd of yours
type: application
version: 0.1.0
appVersion: 0.1.0
# For the label that holds a pod's ordinal.
kubeVersion: ">=1.28.0-0"
