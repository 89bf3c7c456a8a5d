"""Methods that are wrong, or odd, whatever has gone before."""

from pika.spec import Basic, Channel, Exchange, Queue, Tx

MISSING = "diff.missing"
BAD_QUEUE_ARGUMENTS = [
    {"x-expires": 0},
    {"x-message-ttl": -1},
    {"x-message-ttl": "5"},
    {"x-max-length": -1},
    {"x-max-length-bytes": True},
    {"x-max-priority": 256},
    {"x-overflow": "sideways"},
    {"x-overflow": 1},
    {"x-dead-letter-exchange": 1},
    {"x-dead-letter-routing-key": "a"},
    {"x-single-active-consumer": "yes"},
]
# Each differs from whatever a plan gives a queue.
OTHER_QUEUE_ARGUMENTS = [
    {"x-expires": 600_000},
    {"x-message-ttl": 700_000},
    {"x-max-length": 99},
    {"x-max-length-bytes": 999},
    {"x-max-priority": 7},
    {"x-dead-letter-exchange": MISSING},
    {"x-unknown": 1},
]
BAD_PROPERTIES = [
    {"user_id": "mallory"},
    {"expiration": "soon"},
    {"expiration": "-1"},
    {"expiration": "1.5"},
    {"headers": {"CC": "a"}},
]
CHANNEL_FAULTS = [
    Exchange.Declare(exchange=""),
    Exchange.Declare(exchange="", passive=True),
    Exchange.Declare(exchange="amq.mine"),
    Exchange.Declare(exchange="amq.direct", durable=True),
    Exchange.Declare(exchange="amq.topic", durable=True),
    Exchange.Declare(exchange="amq.match", passive=True),
    Exchange.Declare(exchange=MISSING, passive=True),
    Exchange.Declare(exchange=MISSING, type="sideways"),
    Exchange.Declare(exchange=MISSING, arguments={"alternate-exchange": 1}),
    Exchange.Delete(exchange=""),
    Exchange.Delete(exchange="amq.fanout"),
    Exchange.Delete(exchange=MISSING),
    Exchange.Bind(destination="", source="amq.direct"),
    Exchange.Bind(destination=MISSING, source="amq.direct"),
    Exchange.Unbind(destination="amq.direct", source=MISSING),
    Queue.Declare(queue="amq.mine"),
    Queue.Declare(queue=MISSING, passive=True),
    Queue.Bind(queue=MISSING, exchange="amq.direct"),
    Queue.Unbind(queue=MISSING, exchange="amq.direct"),
    Queue.Purge(queue=MISSING),
    Queue.Purge(queue=""),
    Queue.Delete(queue=MISSING),
    Basic.Get(queue=MISSING),
    Basic.Consume(queue=MISSING),
    Basic.Cancel(consumer_tag="nobody"),
    Basic.Ack(9999),
    Basic.Ack(9999, multiple=True),
    Basic.Nack(9999),
    Basic.Reject(9999),
    Basic.Reject(0),
    Tx.Commit(),
    Tx.Rollback(),
]
CONNECTION_FAULTS = [
    Channel.Open(),
    Channel.Flow(active=False),
    Basic.Qos(prefetch_size=1),
    Basic.Recover(requeue=False),
]
