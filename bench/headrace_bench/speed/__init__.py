"""`headrace bench broker`: the same requests, to Headrace and to Apache Kafka."""
