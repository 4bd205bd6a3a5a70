"""`headrace bench broker`: the same produce requests, to Headrace and to Apache Kafka."""
