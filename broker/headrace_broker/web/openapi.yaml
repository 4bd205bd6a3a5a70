openapi: 3.1.0
info:
  title: Headrace
  version: ""
  description: >-
    A broker's HTTP port. In a cluster any broker answers for all, except in /live, /ready, /metrics
    and /api/v1/broker. The routes under /api/v1/feed/ are private to Headrace's client. Those under
    /registry are Confluent's Schema Registry API, which has a description of its own.
  license: {name: Apache-2.0, identifier: Apache-2.0}
security: [{}, {password: []}, {certificate: []}, {session: []}]
paths:
  /live:
    get:
      summary: Answer 200 whenever the process answers, even while it starts, recovers or waits for its cluster.
      security: []
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: &failure {$ref: "#/components/responses/Failure"}
  /ready:
    get:
      summary: Answer 200 once all data can be served and, in a cluster, this broker's copies are in sync.
      security: []
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: *failure
  /metrics:
    get:
      summary: Give this broker's metrics, for Prometheus.
      responses:
        "200": {description: Prometheus text., content: {text/plain: {}}}
        default: *failure
  /api/v1/openapi.json:
    get:
      summary: Give this document.
      responses: &done
        "200": {$ref: "#/components/responses/Done"}
        default: *failure
  /api/v1/broker:
    get:
      summary: Describe this broker.
      responses:
        "200": {description: The broker., content: {application/json: {schema: &broker {$ref: "#/components/schemas/Broker"}}}}
        default: *failure
  /api/v1/activity:
    get:
      summary: Describe every broker, and give their traffic second by second, the newest last.
      parameters:
        - {name: seconds, in: query, schema: {type: integer, minimum: 0, maximum: 300, default: 60}}
      responses:
        "200":
          description: The activity.
          content:
            application/json:
              schema:
                properties:
                  is_cluster: &flag {type: boolean}
                  brokers: {type: array, items: *broker}
                  silent: &numbers {type: array, items: &number {type: integer}}
                  seconds:
                    type: array
                    items:
                      properties:
                        produced_bytes: *number
                        fetched_bytes: *number
                        fed_bytes: *number
                        produce_requests: *number
                        p50_s: {type: [number, "null"]}
                        p99_s: {type: [number, "null"]}
                        unspilled_bytes: *number
        default: *failure
  /api/v1/trainers:
    get:
      summary: List the streams that are being read, as they describe themselves.
      responses:
        "200":
          description: The trainers.
          content:
            application/json:
              schema:
                type: array
                items:
                  properties:
                    topic: &text {type: string}
                    job: *text
                    host: *text
                    pid: *number
                    rank: *number
                    world_size: *number
                    transport: {enum: [local, network]}
                    epoch: *number
                    step: *number
                    rows_per_s: {type: number, description: Over whole steps in the last 10 s or more.}
                    bytes_per_s: {type: [number, "null"], description: The approximate size of those rows.}
                    lag_rows: {type: [integer, "null"], description: "What a following job has yet to get, on its first rank."}
                    lag_seconds: {type: [number, "null"], description: The age of the oldest of those rows.}
                    stall_share: {type: number, minimum: 0, maximum: 1}
        default: *failure
  /api/v1/session:
    get:
      summary: Say who the caller is, and where clients reach this broker.
      responses:
        "200":
          description: The caller. With auth off, the user is null.
          content:
            application/json:
              schema: {properties: {user: {type: [string, "null"]}, is_signed_in: *flag, address: *text, uses_tls: *flag}}
        default: *failure
    post:
      summary: Exchange the password or token in the Authorization header for a session cookie.
      responses: *done
    delete:
      summary: End the session.
      responses: *done
  /api/v1/backup:
    get:
      summary: Give what `headrace backup` saves. It needs a super user.
      responses:
        "200": {description: The backup., content: {application/x-tar: {}}}
        default: *failure
  /api/v1/cluster:
    get:
      summary: List a cluster's brokers, and the partitions that need attention.
      responses:
        "200":
          description: The cluster.
          content:
            application/json:
              schema:
                properties:
                  cluster_id: *text
                  controller: &maybe {type: [integer, "null"]}
                  is_current: *flag
                  recovery:
                    description: While the metadata store is being rebuilt, the brokers that have yet to start.
                    type: [object, "null"]
                    properties:
                      waiting_for: {type: array, items: *number}
                  partition_count: *number
                  move_rate: *maybe
                  brokers:
                    type: array
                    items:
                      properties:
                        node_id: *number
                        state: {enum: [up, stopping, down]}
                        draining: *flag
                        rack: &maybe_text {type: [string, "null"]}
                        host: *maybe_text
                        port: *maybe
                        http_port: *maybe
                        leads: *number
                        holds: *number
                  partitions:
                    type: array
                    items:
                      properties:
                        topic: *text
                        partition: *number
                        leader: *maybe
                        leader_epoch: *number
                        replicas: *numbers
                        in_sync: *numbers
                        waiting_for: *numbers
                        moving_to: {type: [array, "null"], items: *number}
                        loss: {type: [object, "null"]}
        default: *failure
  /api/v1/cluster/rebalance:
    post:
      <<: &move
        requestBody:
          content: {application/json: {schema: {properties: {brokers: *numbers, dry_run: *flag, rate: *number}}}}
        responses:
          "200":
            description: The moves that have begun.
            content:
              application/json:
                schema:
                  properties:
                    moves: {type: array, items: {properties: {topic: *text, partition: *number, replicas: *numbers}}}
          default: *failure
      summary: Spread the replicas evenly.
  /api/v1/cluster/drain:
    post: {<<: *move, summary: Move all replicas off some brokers.}
  /api/v1/cluster/undrain:
    post: {<<: *move, summary: Let some brokers have replicas again.}
  /api/v1/cluster/remove:
    post: {<<: *move, summary: Forget brokers that are drained and stopped.}
  /api/v1/quotas:
    get:
      summary: List the quotas.
      responses:
        "200":
          description: The quotas.
          content:
            application/json:
              schema:
                type: array
                items: &quota
                  properties:
                    entity:
                      description: A user, a client-id or both. A null name is the default.
                      type: object
                      additionalProperties: *maybe_text
                    values: {type: object, additionalProperties: {type: [number, string, "null"]}}
        default: *failure
    patch:
      summary: Set some of an entity's quotas, and remove those that are null. A string may have a unit.
      requestBody: {required: true, content: {application/json: {schema: *quota}}}
      responses:
        "200": {description: The entity's quotas., content: {application/json: {schema: *quota}}}
        default: *failure
  /api/v1/topics:
    get:
      summary: List the topics.
      parameters:
        - &summary {name: summary, in: query, description: Give totals in place of each partition., schema: *flag}
      responses:
        "200": {description: The topics., content: {application/json: {schema: {type: array, items: &topic {$ref: "#/components/schemas/Topic"}}}}}
        default: *failure
    post:
      summary: Create a topic.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              required: [name]
              properties:
                name: *text
                partitions: *number
                replication_factor: *number
                config: {type: object, additionalProperties: {type: [string, number, boolean]}}
      responses:
        "201": {description: The new topic., content: {application/json: {schema: {properties: {name: *text, id: *text}}}}}
        default: *failure
  /api/v1/topics/{name}:
    parameters: &named
      - &name {name: name, in: path, required: true, schema: *text}
    get:
      summary: Describe a topic.
      parameters: [*summary]
      responses:
        "200": {description: The topic., content: {application/json: {schema: *topic}}}
        default: *failure
    patch:
      summary: Add partitions, change settings, or begin to add or drop replicas. A null gives a setting its default.
      description: A setting whose name ends in .ms or .bytes may have a unit, as in 7d or 2GiB.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              properties:
                partitions: *number
                replication_factor: *number
                config: {type: object, additionalProperties: {type: [string, number, boolean, "null"]}}
                dry_run: {type: boolean, description: "Change nothing, and say what the settings would delete."}
      responses:
        "200":
          description: It is so. Only a dry run has these fields, and an unknown figure is null.
          content:
            application/json:
              schema: {properties: {records: *maybe, rows: *maybe, size_bytes: *maybe, held_bytes: *maybe, warning: *maybe_text}}
        default: *failure
    delete:
      summary: Delete a topic, with its records and snapshots.
      responses: *done
  /api/v1/topics/{name}/settings:
    parameters: *named
    get:
      summary: List a topic's settings, and what each may be.
      responses:
        "200":
          description: The settings.
          content:
            application/json:
              schema:
                type: array
                items: {properties: {name: *text, value: *text, default: *text, is_set: *flag, has_effect: *flag, expected: *text}}
        default: *failure
  /api/v1/topics/{name}/partitions:
    parameters: *named
    get:
      summary: Describe some partitions, with the offsets that groups have committed there.
      parameters:
        - {name: first, in: query, schema: {type: integer, minimum: 0, default: 0}}
        - &limit {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
      responses:
        "200":
          description: The partitions.
          content:
            application/json:
              schema:
                properties:
                  partition_count: *number
                  partitions: &partitions {type: array, items: {$ref: "#/components/schemas/Partition"}}
        default: *failure
  /api/v1/topics/{name}/records:
    parameters: *named
    get:
      summary: Read a partition's committed records. A page ends early at about 4 MiB.
      parameters:
        - {name: partition, in: query, schema: {type: integer, minimum: 0, default: 0}}
        - {name: offset, in: query, description: Below zero it counts back from the end., schema: {type: integer, default: 0}}
        - {name: before, in: query, description: Give the last records before this offset., schema: {type: integer, minimum: 0}}
        - {name: time_ms, in: query, description: Start at the first record at or after this time., schema: {type: integer, minimum: 0}}
        - *limit
        - {name: values, in: query, description: A preview is cut short and made readable., schema: {enum: [whole, preview], default: whole}}
      responses:
        "200":
          description: The records. Bytes that are not UTF-8 come as key_base64 or value_base64.
          content:
            application/json:
              schema:
                properties:
                  start_offset: *number
                  end_offset: *number
                  high_watermark: {type: integer, description: "Above end_offset while an open transaction holds records back."}
                  next_offset: *number
                  previous_offset: {type: integer, description: "With before, the value of it that gives the page before this one."}
                  records:
                    type: array
                    items: &record
                      properties:
                        offset: *number
                        timestamp_ms: *number
                        size_bytes: *number
                        key: &bytes {$ref: "#/components/schemas/Bytes"}
                        key_base64: *text
                        value: *bytes
                        value_base64: *text
                        headers: {type: array, items: {properties: {name: *text, value: *bytes, value_base64: *text}}}
        default: *failure
    post:
      summary: Write the body as a record or, as application/x-ndjson, each line as one. It answers as acks=all would.
      parameters:
        - {name: key, in: query, description: It picks the partition as Java's client does., schema: *text}
        - {name: partition, in: query, schema: {type: integer, minimum: 0}}
      requestBody:
        content: {application/octet-stream: {}, application/x-ndjson: {}}
      responses:
        "200": {description: Where they went., content: {application/json: {schema: {properties: {partition: *number, offset: *number, count: *number}}}}}
        default: *failure
  /api/v1/topics/{name}/record:
    parameters: *named
    get:
      summary: Give long previews of one committed record. Of a table, that is 20 rows of 40 columns.
      parameters:
        - {name: partition, in: query, schema: {type: integer, minimum: 0, default: 0}}
        - {name: offset, in: query, required: true, schema: {type: integer, minimum: 0}}
        - {name: row, in: query, description: A table's first row to show., schema: {type: integer, minimum: 0, default: 0}}
        - {name: column, in: query, description: Its first column to show., schema: {type: integer, minimum: 0, default: 0}}
        - {name: cell, in: query, description: Give only that cell at length., schema: *flag}
      responses:
        "200": {description: The record., content: {application/json: {schema: *record}}}
        default: *failure
  /api/v1/topics/{name}/schema:
    parameters: *named
    get:
      summary: List the columns of a topic's tables.
      responses:
        "200":
          description: The columns.
          content:
            application/json:
              schema: {properties: {columns: {type: array, items: {properties: {name: *text, type: *text, nullable: *flag}}}}}
        default: *failure
  /api/v1/topics/{name}/table:
    parameters: *named
    get:
      summary: Give all rows of a table topic as one file. If that fails part-way, the connection is cut.
      parameters:
        - {name: format, in: query, schema: {enum: [arrow, parquet, csv, jsonl], default: arrow}}
        - {name: column, in: query, schema: {type: array, items: *text}}
        - {name: snapshot, in: query, schema: *text}
      responses:
        "200":
          description: The rows, partition by partition.
          content: {application/vnd.apache.arrow.stream: {}, application/vnd.apache.parquet: {}, text/csv: {}, application/x-ndjson: {}}
        default: *failure
  /api/v1/snapshots:
    get:
      summary: List every topic's named snapshots.
      responses: &snapshots
        "200": {description: The snapshots., content: {application/json: {schema: {type: array, items: &snapshot {$ref: "#/components/schemas/Snapshot"}}}}}
        default: *failure
  /api/v1/holds:
    get:
      summary: List the names and open streams that keep data from retention.
      responses:
        "200": {description: The holds., content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Hold"}}}}}
        default: *failure
  /api/v1/topics/{name}/snapshots:
    parameters: *named
    get:
      summary: List a topic's named snapshots.
      responses: *snapshots
  /api/v1/topics/{name}/snapshots/{snapshot}:
    parameters:
      - *name
      - {name: snapshot, in: path, required: true, schema: *text}
    put:
      summary: Name the topic as it is now, unless the name exists.
      description: since and until are each an ISO 8601 time, a duration ago such as 7d, or now. If exist_ok is false, a name that exists gets 409.
      requestBody:
        content: {application/json: {schema: {properties: {pinned: *flag, since: *text, until: *text, exist_ok: *flag}}}}
      responses: &one_snapshot
        "200": {description: The snapshot., content: {application/json: {schema: *snapshot}}}
        default: *failure
    patch:
      summary: Pin or unpin a snapshot.
      requestBody:
        content: {application/json: {schema: {properties: {pinned: *flag}}}}
      responses: *one_snapshot
    delete:
      summary: Drop a snapshot.
      responses: *one_snapshot
  /api/v1/groups:
    get:
      summary: List the consumer groups.
      parameters: [*summary]
      responses:
        "200": {description: The groups., content: {application/json: {schema: {type: array, items: &group {$ref: "#/components/schemas/Group"}}}}}
        default: *failure
  /api/v1/groups/{name}:
    parameters: *named
    get:
      summary: Describe a group, with its lag.
      responses:
        "200": {description: The group., content: {application/json: {schema: *group}}}
        default: *failure
    delete:
      summary: Delete a group that has no members.
      responses: *done
  /api/v1/groups/{name}/offsets:
    parameters: *named
    put:
      summary: Move a group that has no members, either `to` a place or to a `time_ms`.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              properties:
                to: {oneOf: [{enum: [earliest, latest]}, *number]}
                time_ms: *number
                topic: *text
                partition: *number
                dry_run: *flag
      responses:
        "200": {description: Its new offsets., content: {application/json: {schema: &offsets {$ref: "#/components/schemas/Offsets"}}}}
        default: *failure
components:
  securitySchemes:
    password: {type: http, scheme: basic}
    certificate: {type: mutualTLS}
    session: {type: apiKey, in: cookie, name: headrace-session-PORT, description: It is for the console.}
  responses:
    Done: {description: It is so., content: {application/json: {schema: {type: object}}}}
    Failure:
      description: It is refused. A 503 passes by itself.
      content: {application/json: {schema: {required: [error], properties: {error: *text}}}}
  schemas:
    Broker:
      properties:
        version: *text
        cluster_id: *text
        node_id: *number
        durability: {enum: [hot, disk]}
        promise: *text
        unsynced_bytes: *number
        unspilled_bytes: *number
        at_risk_bytes: *number
        trouble: *maybe_text
        connections: *number
        hot_tier: {properties: {kind: *text, size_bytes: *number, allocated_bytes: *number, leased_bytes: *number}}
    Topic:
      description: A summary has the totals, and no config or partitions.
      properties:
        name: *text
        id: *text
        config: {type: object, additionalProperties: *text}
        partitions: *partitions
        partition_count: *number
        leaderless: *number
        overrides: {type: array, items: *text, description: The settings that this topic sets for itself.}
        records: {type: integer, description: "The committed records or, unless is_counted, the offsets."}
        is_counted: *flag
        rows: &rows {type: [integer, "null"], description: The rows of its tables. Null if it has none or they are not counted yet.}
        <<: &sizes
          size_bytes: *number
          hot_bytes: *number
          disk_bytes: *number
          object_bytes: *number
          evicted_bytes: {type: integer, description: What is in object storage alone.}
          produced_bytes: &counter {type: integer, description: Since the leader started.}
          fetched_bytes: *counter
          fed_bytes: *counter
    Partition:
      properties:
        <<: *sizes
        index: *number
        leader: *maybe
        replicas: *numbers
        in_sync: *numbers
        start_offset: *maybe
        end_offset: *maybe
        fetch_offset: {type: [integer, "null"], description: Where a consumer last read in the last 10 s.}
        feed_offset: {type: [integer, "null"], description: The same for a trainer.}
        records: &records {type: [integer, "null"], description: The committed records. Null if they are not counted.}
        rows: *rows
        groups: {type: object, additionalProperties: *number}
        lags: {type: object, additionalProperties: *maybe}
    Bytes:
      oneOf:
        - *maybe_text
        - type: object
          properties:
            kind: {enum: ["null", text, msgpack, avro, protobuf, json, table, binary]}
            text: *text
            is_cut: *flag
            row_count: *number
            column_count: *number
            columns: &texts {type: array, items: *text}
            rows: {type: array, items: *texts}
    Snapshot:
      properties:
        topic: *text
        name: *text
        start_offsets: *numbers
        end_offsets: *numbers
        since_ms: {type: [integer, "null"], description: The snapshot has only records from this timestamp on.}
        until_ms: {type: [integer, "null"], description: The snapshot has only records before this timestamp.}
        records: *records
        rows: *rows
        leader_epochs: *numbers
        created_ms: *number
        used_ms: *number
        pinned: *flag
        expired: *flag
    Hold:
      description: The bytes are those of one replica, and are null while a partition has no leader.
      properties:
        topic: *text
        kind: {enum: [snapshot, stream]}
        name: {type: [string, "null"]}
        pinned: *flag
        follows: *flag
        used_ms: *number
        start_offsets: *numbers
        held_bytes: {type: [integer, "null"]}
        expired_bytes: {type: [integer, "null"]}
    Group:
      description: A summary has member_count, topics and lag, and no members or offsets.
      properties:
        name: *text
        protocol: *text
        state: *text
        members: {type: array, items: {properties: {id: *text, instance_id: *maybe_text, client_id: *text, client_host: *text}}}
        offsets: *offsets
        member_count: *number
        topics: *texts
        lag: *number
        unknown_lags: {type: integer, description: How many partitions the lag leaves out.}
    Offsets:
      type: array
      items: {properties: {topic: *text, partition: *number, offset: *maybe, end_offset: *maybe, lag: *maybe, member_id: *maybe_text}}
