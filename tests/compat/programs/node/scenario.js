// The scenario of test_matrix.py. Arguments: address, topic and codecs.
const { Kafka, CompressionTypes, Partitioners, logLevel } = require("kafkajs");

const [address, topic, names] = process.argv.slice(2);
const codecs = names.split(",");
const kafka = new Kafka({ brokers: [address], logLevel: logLevel.NOTHING });
const createPartitioner = Partitioners.DefaultPartitioner;

async function using(client, work) {
  await client.connect();
  await work(client);
  await client.disconnect();
}

async function until(condition) {
  while (!condition()) await new Promise((wake) => setTimeout(wake, 10));
}

async function main() {
  await using(kafka.admin(), async (admin) => {
    await admin.createTopics({ topics: [{ topic, numPartitions: 2 }] });
    await admin.createPartitions({ topicPartitions: [{ topic, count: 4 }] });
  });
  await using(kafka.producer({ createPartitioner }), async (producer) => {
    for (const codec of codecs) {
      const value = (n) => codec + n + ".".repeat(200);
      const messages = Array.from({ length: 100 }, (_, n) => ({ partition: n % 4, value: value(n) }));
      await producer.send({ topic, messages, compression: codec === "gzip" ? CompressionTypes.GZIP : 0 });
    }
  });
  const transactional = { createPartitioner, transactionalId: topic, maxInFlightRequests: 1, idempotent: true };
  await using(kafka.producer(transactional), async (producer) => {
    for (const value of ["aborted", "committed"]) {
      const transaction = await producer.transaction();
      await transaction.send({ topic, messages: [{ partition: 0, value }] });
      const topics = [{ topic, partitions: [{ partition: 0, offset: "7" }] }];
      await transaction.sendOffsets({ consumerGroupId: `${topic}-txn`, topics });
      await (value === "aborted" ? transaction.abort() : transaction.commit());
    }
  });

  const seen = new Set();
  const held = [0, 0];
  const members = held.map(() => kafka.consumer({ groupId: topic, heartbeatInterval: 200, maxWaitTimeInMs: 200 }));
  for (const [n, member] of members.entries()) {
    member.on(member.events.GROUP_JOIN, ({ payload }) => (held[n] = payload.memberAssignment[topic].length));
    await member.connect();
    await member.subscribe({ topic, fromBeginning: true });
    await member.run({ eachMessage: async ({ message }) => void seen.add(message.value.toString()) });
  }
  await until(() => held.every((count) => count === 2) && seen.size > 100 * codecs.length);
  await Promise.all(members.map((member) => member.disconnect()));
  seen.forEach((value) => console.log(value));
}

main();
