# Give `image`, `etcd.endpoints`, and either `auth.mode` or `auth.allowUnauthenticated`.

# Built from Headrace's Dockerfile. None is published.
image: ""
imagePullSecrets: []

# Drain the last brokers before lowering this.
brokers: 3

etcd:
  # Such as ["https://etcd-0.etcd:2379"].
  endpoints: []
  # "" is /headrace/NAMESPACE/RELEASE.
  prefix: ""
  # A secret with ca.crt and, for clientCertificate, tls.crt and tls.key.
  tlsSecret: ""
  clientCertificate: false
  # For an etcd with authentication on: a secret with `username` and `password`.
  userSecret: ""

auth:
  # "sasl", "mtls", "oauth", or several with commas. "oauth" needs the oauth_ settings below.
  mode: ""
  allowUnauthenticated: false
  # With sasl, the first of these is made with the `password` in passwordSecret.
  superUsers: [root]
  passwordSecret: ""

# A secret with tls.crt and tls.key and, for mtls, the clients' authority in ca.crt.
tlsSecret: ""

# A secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, for settings.object_store.
objectStoreSecret: ""

hot:
  sizeMiB: 1024
  # A class of volumes that are mounted with DAX. With "", the hot tier is emulated in memory.
  pmemStorageClass: ""

# A folder on each node, in which its broker makes the socket that gives trainers there zero-copy
# reads. It must exist, and user 10001 must be able to write to it. Trainers mount it at the same path.
trainerSocketDir: ""

data:
  size: 100Gi
  # "" is the cluster's default.
  storageClass: ""

# A broker uses little more than one core. An emulated hot tier is added to its memory.
cpu: "1"
memoryMiB: 1024

# Any other setting in config.example.toml.
settings:
  host: 0.0.0.0
  min_insync_replicas: 2

# How long a new broker may take to answer /live, and a stopping one to hand over (10 s) and spill.
startSeconds: 1800
stopSeconds: 120

# "preferred" lets brokers share a node, and so its failure.
antiAffinity: required
nodeSelector: {}
tolerations: []
podAnnotations: {}
serviceAccountName: ""
clusterDomain: cluster.local
