// Uses a schema registry through franz-go's client. Arguments: the registry's URL, and a topic whose
// value subject has a Protobuf schema. It prints that schema's source, and fails on any surprise.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/twmb/franz-go/pkg/sr"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect(holds bool, what string) {
	if !holds {
		panic("expected " + what)
	}
}

func record(fields string) sr.Schema {
	return sr.Schema{Schema: `{"type": "record", "name": "Click", "fields": [` + fields + `]}`}
}

func main() {
	ctx, topic := context.Background(), os.Args[2]
	client := must(sr.NewClient(sr.URLs(os.Args[1])))
	expect(len(must(client.SupportedTypes(ctx))) == 3, "three types")

	// The source that Go is served is the schema that Python registered.
	written := must(client.SchemaByVersion(ctx, topic+"-value", -1))
	fmt.Print(written.Schema.Schema)
	again := must(client.CreateSchema(ctx, topic+"-value", written.Schema))
	expect(again.ID == written.ID && again.Type == sr.TypeProtobuf, "the same Protobuf schema")
	imported := written.References[0]
	users := must(client.SchemaReferences(ctx, imported.Subject, imported.Version))
	expect(len(users) == 1 && users[0].ID == written.ID, "one user of the import")

	subject, breaking := topic+"-key", record(`{"name": "n", "type": "int"}`)
	first := must(client.CreateSchema(ctx, subject, record("")))
	expect(must(client.LookupSchema(ctx, subject, record(""))).ID == first.ID, "a lookup")
	expect(must(client.SchemaByID(ctx, first.ID)).Type == sr.TypeAvro, "Avro")
	verdict := must(client.CheckCompatibility(sr.WithParams(ctx, sr.Verbose), subject, -1, breaking))
	expect(!verdict.Is && len(verdict.Messages) == 1, "one incompatibility")
	_, err := client.CreateSchema(ctx, subject, breaking)
	var refusal *sr.ResponseError
	expect(errors.As(err, &refusal) && refusal.StatusCode == 409, "a conflict")

	set := client.SetCompatibility(ctx, sr.SetCompatibility{Level: sr.CompatForward}, subject)
	expect(set[0].Err == nil, "a level to be set")
	expect(client.Compatibility(ctx, subject)[0].Level == sr.CompatForward, "that level")
	expect(client.Mode(ctx)[0].Mode == sr.ModeReadWrite, "the default mode")
	expect(must(client.CreateSchema(ctx, subject, breaking)).Version == 2, "a second version")
	expect(len(must(client.DeleteSubject(ctx, subject, sr.SoftDelete))) == 2, "a soft deletion")
	expect(len(must(client.DeleteSubject(ctx, subject, sr.HardDelete))) == 2, "a hard deletion")
}
