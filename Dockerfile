# docker build -t headrace .
# docker run -v headrace:/data -p 127.0.0.1:9092:9092 -p 127.0.0.1:9480:9480 \
#     -e HEADRACE_ALLOW_UNAUTHENTICATED=true headrace
# The broker listens on all of the container's addresses, so it needs that setting or auth.

# For deploy/compose.yaml.
FROM debian:bookworm-slim AS etcd
RUN apt-get update \
 && apt-get install -y --no-install-recommends etcd-server \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o etcd /data
USER etcd
VOLUME /data
ENTRYPOINT ["etcd"]

FROM python:3.11-bookworm AS build
COPY . /src
RUN python -m venv /opt/headrace \
 && /opt/headrace/bin/pip install --no-cache-dir -c /src/constraints.txt '/src[avro,protobuf,s3]' \
 && /opt/headrace/bin/python /src/.ci/check_wheel.py

FROM python:3.11-slim-bookworm
RUN apt-get update \
 && (apt-get install -y --no-install-recommends libpmem1 || echo "No libpmem here: DAX will use msync") \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --no-create-home headrace \
 && install -d -o headrace /data
COPY --from=build /opt/headrace /opt/headrace

# Clients on other hosts or in other containers need their own name for the broker in
# HEADRACE_ADVERTISED_ADDRESS.
# The hot tier is on the volume, and so in the host's page cache, which outlives a killed container.
# A container's /dev/shm does not.
ENV PATH=/opt/headrace/bin:$PATH \
    HEADRACE_DATA_DIR=/data \
    HEADRACE_HOT_DIR=/data/hot \
    HEADRACE_HOST=0.0.0.0 \
    HEADRACE_ADVERTISED_ADDRESS=localhost
USER 10001
VOLUME /data
EXPOSE 9092 9480
# With a tls_cert, give the container a check that speaks HTTPS instead.
HEALTHCHECK --interval=10s --start-period=5m \
    CMD ["python", "-c", "import os, urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:%s/live' % os.getenv('HEADRACE_HTTP_PORT', 9480))"]
ENTRYPOINT ["headrace"]
CMD ["serve"]
