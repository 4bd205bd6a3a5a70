// The scenario of test_matrix.py. Arguments: address, topic, codecs, and the client.
package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

var address, topic = os.Args[1], os.Args[2]

type client interface {
	createTopic()
	write(codec string, values []string)
	transact()
	// member stays in the group until the context ends, and then commits.
	member(ctx context.Context, holds func(partitions int), saw func(value string))
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func until(condition func() bool) {
	for !condition() {
		time.Sleep(10 * time.Millisecond)
	}
}

func main() {
	codecs := strings.Split(os.Args[3], ",")
	kafka := map[string]client{"franz-go": franz{}, "sarama": ibm{}}[os.Args[4]]
	kafka.createTopic()
	for _, codec := range codecs {
		var values []string
		for n := range 100 {
			values = append(values, fmt.Sprint(codec, n, strings.Repeat(".", 200)))
		}
		kafka.write(codec, values)
	}
	kafka.transact()

	var seen sync.Map
	var count atomic.Int32
	var held [2]atomic.Int32
	var members sync.WaitGroup
	saw := func(value string) {
		if _, known := seen.LoadOrStore(value, nil); !known {
			fmt.Println(value)
			count.Add(1)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	for n := range held {
		members.Go(func() { kafka.member(ctx, func(p int) { held[n].Store(int32(p)) }, saw) })
		until(func() bool { return held[n].Load() > 0 })
	}
	until(func() bool { return held[0].Load() == 2 && int(count.Load()) > 100*len(codecs) })
	stop()
	members.Wait()
}
