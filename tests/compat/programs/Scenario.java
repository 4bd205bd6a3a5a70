import java.time.Duration;
import java.util.*;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicIntegerArray;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;

/** The scenario of test_matrix.py. Arguments: address, topic, codecs, and a consumer setting. */
public class Scenario {
    static String address, topic;

    static Map<String, Object> config(String... pairs) {
        var config = new HashMap<String, Object>(Map.of("bootstrap.servers", address));
        for (var pair : pairs) config.put(pair.split("=")[0], pair.split("=")[1]);
        return config;
    }

    static KafkaProducer<String, String> producer(String setting) {
        return new KafkaProducer<>(config(setting), new StringSerializer(), new StringSerializer());
    }

    public static void main(String[] args) throws Exception {
        address = args[0];
        topic = args[1];
        var codecs = args[2].split(",");
        try (var admin = Admin.create(config())) {
            admin.createTopics(List.of(new NewTopic(topic, 2, (short) 1))).all().get();
            admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(4))).all().get();
        }
        for (var codec : codecs) {
            try (var producer = producer("compression.type=" + codec)) {
                for (int n = 0; n < 100; n++) {
                    producer.send(new ProducerRecord<>(topic, n % 4, "k", codec + n + ".".repeat(200)));
                }
            }
        }
        try (var producer = producer("transactional.id=" + topic)) {
            producer.initTransactions();
            producer.beginTransaction();
            producer.send(new ProducerRecord<>(topic, 0, "k", "aborted")).get();
            producer.abortTransaction();
            producer.beginTransaction();
            producer.send(new ProducerRecord<>(topic, 0, "k", "committed"));
            try (var consumer = consumer(topic + "-txn", args[3])) {
                var offsets = Map.of(new TopicPartition(topic, 0), new OffsetAndMetadata(7));
                producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
            }
            producer.commitTransaction();
        }
        consumeInAGroup(args[3], 100 * codecs.length + 1).forEach(System.out::println);
    }

    static KafkaConsumer<String, String> consumer(String group, String setting) {
        var config = config("group.id=" + group, "auto.offset.reset=earliest", "isolation.level=read_committed", setting);
        return new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer());
    }

    static Set<String> consumeInAGroup(String setting, int count) throws Exception {
        Set<String> seen = ConcurrentHashMap.newKeySet();
        var held = new AtomicIntegerArray(2);
        var members = new ArrayList<Thread>();
        for (int n = 0; n < 2; n++) {
            int number = n;
            members.add(new Thread(() -> {
                try (var consumer = consumer(topic, setting)) {
                    consumer.subscribe(List.of(topic));
                    while (seen.size() < count || held.get(0) != 2 || held.get(1) != 2) {
                        consumer.poll(Duration.ofMillis(50)).forEach(record -> seen.add(record.value()));
                        if (held.get(number) != 2) held.set(number, consumer.assignment().size());
                    }
                }
            }));
            members.get(n).start();
            while (held.get(0) == 0) Thread.sleep(10);
        }
        for (var member : members) member.join();
        return seen;
    }
}
