package main

import (
	"context"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

type franz struct{}

var forever = context.Background()

func (franz) connect(options ...kgo.Opt) *kgo.Client {
	manual := kgo.RecordPartitioner(kgo.ManualPartitioner())
	return must(kgo.NewClient(append(options, kgo.SeedBrokers(address), manual)...))
}

func (f franz) createTopic() {
	admin := kadm.NewClient(f.connect())
	defer admin.Close()
	must(admin.CreateTopic(forever, 2, 1, nil, topic))
	check(must(admin.UpdatePartitions(forever, 4, topic)).Error())
}

func (f franz) write(codec string, values []string) {
	producer := f.connect(kgo.ProducerBatchCompression(map[string]kgo.CompressionCodec{
		"none":   kgo.NoCompression(),
		"gzip":   kgo.GzipCompression(),
		"snappy": kgo.SnappyCompression(),
		"lz4":    kgo.Lz4Compression(),
		"zstd":   kgo.ZstdCompression(),
	}[codec]))
	defer producer.Close()
	var records []*kgo.Record
	for n, value := range values {
		records = append(records, &kgo.Record{Topic: topic, Partition: int32(n % 4), Value: []byte(value)})
	}
	check(producer.ProduceSync(forever, records...).FirstErr())
}

func (f franz) transact() {
	producer := f.connect(kgo.TransactionalID(topic))
	defer producer.Close()
	for _, value := range []string{"aborted", "committed"} {
		check(producer.BeginTransaction())
		check(producer.ProduceSync(forever, &kgo.Record{Topic: topic, Value: []byte(value)}).FirstErr())
		// Its own way to send offsets takes them from a group's member, so these go as requests.
		id, epoch, err := producer.ProducerID(forever)
		check(err)
		add := kmsg.AddOffsetsToTxnRequest{TransactionalID: topic, ProducerID: id, ProducerEpoch: epoch, Group: topic + "-txn"}
		must(add.RequestWith(forever, producer))
		commit := kmsg.TxnOffsetCommitRequest{TransactionalID: topic, ProducerID: id, ProducerEpoch: epoch, Group: add.Group, Generation: -1}
		commit.Topics = []kmsg.TxnOffsetCommitRequestTopic{{Topic: topic, Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: 7}}}}
		must(commit.RequestWith(forever, producer))
		check(producer.EndTransaction(forever, value == "committed"))
	}
}

func (f franz) member(ctx context.Context, holds func(int), saw func(string)) {
	held := 0
	by := func(sign int) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
			held += sign * len(partitions[topic])
			holds(held)
		}
	}
	consumer := f.connect(
		kgo.ConsumerGroup(topic),
		kgo.ConsumeTopics(topic),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.OnPartitionsAssigned(by(1)),
		kgo.OnPartitionsRevoked(by(-1)),
	)
	defer consumer.Close()
	for ctx.Err() == nil {
		consumer.PollFetches(ctx).EachRecord(func(record *kgo.Record) { saw(string(record.Value)) })
		consumer.CommitUncommittedOffsets(forever)
	}
}
