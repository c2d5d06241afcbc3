import com.google.gson.JsonObject;
import java.util.ArrayList;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** Sends with the official producer. It never repeats a request to a broker, so that counts are exact. */
final class Sender {
    private static final int MAX_BATCH_BYTES = 512 * 1024;
    private static final int RECORD_OVERHEAD_BYTES = 400;
    private static final int ROUTE_RETRY_DELAY_MILLIS = 200;

    /** The fields of the Rust struct {@code Message}, and the range of message numbers to send. */
    static final class Spec {
        String topic;
        String keys;
        String tag;
        Map<String, String> properties;
        String body;
        /** The body of each message by its number; null if all have {@code body}. */
        List<String> bodies;
        Integer delayLevel;
        boolean transactional;
        String compression;
        String broker;
        boolean useBatches;
        int from;
        int to;
    }

    private final Driver driver;
    private final Map<String, DefaultMQProducer> producers = new HashMap<>();

    Sender(Driver driver) {
        this.driver = driver;
    }

    /** Sends one message for each number in the range, and returns the id of the last. */
    String send(JsonObject arguments) throws Exception {
        Spec spec = RpcServer.JSON.fromJson(arguments, Spec.class);
        byte[] body = Base64.getDecoder().decode(spec.body);
        DefaultMQProducer producer = getOrStartProducer(spec.compression == null ? "NONE" : spec.compression);
        updateRoute(producer, expandPlaceholders(spec.topic, spec.from));
        boolean useBatches = spec.useBatches && isBatchable(spec);
        int batchSize = useBatches ? Math.max(1, MAX_BATCH_BYTES / (body.length + RECORD_OVERHEAD_BYTES)) : 1;
        String id = "";
        for (int n = spec.from; n < spec.to; ) {
            List<Message> batch = new ArrayList<>();
            while (n < spec.to && batch.size() < batchSize) {
                byte[] messageBody = spec.bodies == null ? body : Base64.getDecoder().decode(spec.bodies.get(n));
                batch.add(buildMessage(spec, messageBody, n++));
            }
            id = sendWhenRouted(producer, spec, batch).getMsgId();
        }
        return id.substring(id.lastIndexOf(',') + 1);
    }

    /** Whether RocketMQ accepts these messages as a batch, which needs plain messages of one non-retry topic. */
    private static boolean isBatchable(Spec spec) {
        return spec.delayLevel == null && !spec.transactional && spec.compression == null
            && !spec.topic.contains("{n}") && !spec.topic.startsWith("%RETRY%");
    }

    private static void updateRoute(DefaultMQProducer producer, String topic) {
        MQClientManager.getInstance().getOrCreateMQClientInstance(producer).updateTopicRouteInfoFromNameServer(topic);
    }

    /** A route update can fail without an exception. The client then refuses a send before it reaches any broker. */
    private static SendResult sendWhenRouted(DefaultMQProducer producer, Spec spec, List<Message> batch)
            throws Exception {
        long deadline = System.currentTimeMillis() + Driver.TIMEOUT_MILLIS;
        while (true) {
            try {
                return sendBatch(producer, spec, batch);
            } catch (MQClientException error) {
                String cause = String.valueOf(error.getMessage());
                boolean lacksRoute = cause.startsWith("The broker[") || cause.startsWith("No route info");
                if (!lacksRoute || System.currentTimeMillis() > deadline) {
                    throw error;
                }
                Thread.sleep(ROUTE_RETRY_DELAY_MILLIS);
                updateRoute(producer, batch.getFirst().getTopic());
            }
        }
    }

    private static SendResult sendBatch(DefaultMQProducer producer, Spec spec, List<Message> batch) throws Exception {
        Message first = batch.getFirst();
        if (spec.transactional) {
            return producer.sendMessageInTransaction(first, null);
        }
        if (spec.broker == null) {
            return batch.size() == 1 ? producer.send(first) : producer.send(batch, Driver.TIMEOUT_MILLIS);
        }
        var queue = new MessageQueue(first.getTopic(), spec.broker, 0);
        return batch.size() == 1 ? producer.send(first, queue) : producer.send(batch, queue, Driver.TIMEOUT_MILLIS);
    }

    private static Message buildMessage(Spec spec, byte[] body, int n) {
        var message = new Message(expandPlaceholders(spec.topic, n), spec.tag, expandPlaceholders(spec.keys, n), body);
        spec.properties.forEach(
            (name, value) -> MessageAccessor.putProperty(message, name, expandPlaceholders(value, n)));
        if (spec.delayLevel != null) {
            message.setDelayTimeLevel(spec.delayLevel);
        }
        return message;
    }

    private static String expandPlaceholders(String template, int n) {
        String number = Integer.toString(n);
        String text = template.replace("{n}", number);
        if (!text.contains("{uuid}")) {
            return text;
        }
        return text.replace("{uuid}", UUID.nameUUIDFromBytes(number.getBytes()).toString());
    }

    private synchronized DefaultMQProducer getOrStartProducer(String compression) throws Exception {
        if (!producers.containsKey(compression)) {
            boolean isUncompressed = compression.equals("NONE");
            // The constructor reads this property, the only codec setting that both 4.x and 5.x clients have.
            System.setProperty("rocketmq.message.compressType", isUncompressed ? "ZLIB" : compression);
            var producer = driver.configure(new TransactionMQProducer("driver_" + compression, driver.credentials));
            producer.setCompressMsgBodyOverHowmuch(isUncompressed ? Integer.MAX_VALUE : 0);
            producer.setMaxMessageSize(15 << 20);
            producer.setSendMsgTimeout(Driver.TIMEOUT_MILLIS);
            producer.setRetryTimesWhenSendFailed(0);
            producer.setTransactionListener(new AlwaysCommit());
            producer.start();
            producers.put(compression, producer);
        }
        return producers.get(compression);
    }

    private static final class AlwaysCommit implements TransactionListener {
        @Override
        public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
            return LocalTransactionState.COMMIT_MESSAGE;
        }

        @Override
        public LocalTransactionState checkLocalTransaction(MessageExt message) {
            return LocalTransactionState.COMMIT_MESSAGE;
        }
    }
}
