package main

import (
	"context"

	"github.com/IBM/sarama"
)

type ibm struct {
	holds func(int)
	saw   func(string)
}

func (ibm) config() *sarama.Config {
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	config.Producer.Partitioner = sarama.NewManualPartitioner
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.IsolationLevel = sarama.ReadCommitted
	return config
}

func (i ibm) createTopic() {
	admin := must(sarama.NewClusterAdmin([]string{address}, i.config()))
	defer admin.Close()
	check(admin.CreateTopic(topic, &sarama.TopicDetail{NumPartitions: 2, ReplicationFactor: 1}, false))
	check(admin.CreatePartitions(topic, 4, nil, false))
	must(admin.ListTopics())
}

func send(producer sarama.SyncProducer, values ...string) {
	var messages []*sarama.ProducerMessage
	for n, value := range values {
		messages = append(messages, &sarama.ProducerMessage{Topic: topic, Partition: int32(n % 4), Value: sarama.StringEncoder(value)})
	}
	check(producer.SendMessages(messages))
}

func (i ibm) write(codec string, values []string) {
	config := i.config()
	check(config.Producer.Compression.UnmarshalText([]byte(codec)))
	producer := must(sarama.NewSyncProducer([]string{address}, config))
	defer producer.Close()
	send(producer, values...)
}

func (i ibm) transact() {
	config := i.config()
	config.Producer.Idempotent, config.Producer.RequiredAcks = true, sarama.WaitForAll
	config.Producer.Transaction.ID, config.Net.MaxOpenRequests = topic, 1
	producer := must(sarama.NewSyncProducer([]string{address}, config))
	defer producer.Close()
	check(producer.BeginTxn())
	send(producer, "aborted")
	check(producer.AbortTxn())
	check(producer.BeginTxn())
	send(producer, "committed")
	check(producer.AddOffsetsToTxn(map[string][]*sarama.PartitionOffsetMetadata{topic: {{Offset: 7}}}, topic+"-txn"))
	check(producer.CommitTxn())
}

func (i ibm) member(ctx context.Context, holds func(int), saw func(string)) {
	group := must(sarama.NewConsumerGroup([]string{address}, topic, i.config()))
	defer group.Close()
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{topic}, ibm{holds, saw}); ctx.Err() == nil {
			check(err)
		}
	}
}

func (i ibm) Setup(session sarama.ConsumerGroupSession) error {
	i.holds(len(session.Claims()[topic]))
	return nil
}

func (ibm) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (i ibm) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		session.MarkMessage(message, "")
		i.saw(string(message.Value))
	}
	return nil
}
