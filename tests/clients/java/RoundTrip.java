import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.*;
import java.util.*;
import java.util.concurrent.*;

/** Publishes and consumes through the broker at the given host and port, and prints what comes back. */
public class RoundTrip {
    private static final int PATIENCE_MILLIS = 10_000;

    public static void main(String[] arguments) throws Exception {
        var factory = new ConnectionFactory();
        factory.setHost(arguments[0]);
        factory.setPort(Integer.parseInt(arguments[1]));
        try (var connection = factory.newConnection()) {
            roundTrip(connection.createChannel());
        }
    }

    private static void roundTrip(Channel channel) throws Exception {
        var events = new LinkedBlockingQueue<String>();
        channel.exchangeDeclare("orders", BuiltinExchangeType.TOPIC, true);
        String queue = channel.queueDeclare().getQueue();
        channel.queueBind(queue, "orders", "eu.*");
        channel.addReturnListener(returned -> events.add("returned " + returned.getReplyText()));

        channel.confirmSelect();
        var properties = MessageProperties.PERSISTENT_TEXT_PLAIN.builder().headers(Map.of("attempt", 7L)).build();
        for (String key : List.of("eu.de", "us.ny", "eu.fr")) {
            channel.basicPublish("orders", key, true, properties, ("to " + key).getBytes(UTF_8));
        }
        channel.waitForConfirmsOrDie(PATIENCE_MILLIS);

        channel.basicQos(1);
        DeliverCallback onDelivery = (tag, delivery) -> {
            channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
            Object attempt = delivery.getProperties().getHeaders().get("attempt");
            events.add(new String(delivery.getBody(), UTF_8) + ", " + attempt.getClass().getSimpleName() + " " + attempt);
        };
        channel.basicConsume(queue, false, onDelivery, (CancelCallback) tag -> events.add("cancelled"));
        print(events, 3);
        System.out.println("left " + channel.queueDelete(queue).getMessageCount());
        print(events, 1);
    }

    private static void print(BlockingQueue<String> events, int count) throws InterruptedException {
        for (int i = 0; i < count; i++) {
            System.out.println(events.poll(PATIENCE_MILLIS, TimeUnit.MILLISECONDS));
        }
    }
}
