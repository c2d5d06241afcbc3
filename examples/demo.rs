//! The scenario of `scripts/demo`: 5,000 orders that look alike die of three causes, and the command line takes them
//! from the alert to a backlog of zero.

use std::{env, io::stdin, sync::Arc, thread, time::Duration};

use testbed::{
    ADMIN_TOKEN, Cluster, MockWebhook, ServerProcess, Version,
    orders::{self, NEW_MERCHANT},
    wait_until_equal,
};

const ORDER_COUNT: usize = 10_000;
const GROUP: &str = "ORDER_PAY";

/// Delays far below the defaults, so that the demo takes about a minute.
const SETTINGS: &str = "
external_url: {url}
defaults:
  resolve_after: 3s
  alerts:
    backlog_warning: {for: 1s}
    backlog_critical: {growth_window: 30s}
";

fn main() {
    let binary = env::args().nth(1).expect("missing argument: the path of dlq-warden, which scripts/demo passes");
    print_step("Starting a RocketMQ name server and broker, a rocketmq-spring consumer and dlq-warden");
    let cluster = Cluster::start(Version::V4_9_7);
    cluster.create_topic("orders");
    let consumer = cluster.consumer(GROUP, "orders").spring().max_retries(0);
    let consumer = consumer.behaviour(orders::reject_new_merchant()).start();
    let chat = Arc::new(MockWebhook::start());
    let channels = format!("channels:\n  chat: {{type: webhook, url: \"{}\"}}\n", chat.url("/chat"));
    let server = ServerProcess::start(binary, &format!("{}{SETTINGS}{channels}", cluster.server_config()));
    server.wait_for_backlog(GROUP, 0);
    println!("  console  {}#token={ADMIN_TOKEN}", server.url("/"));
    println!("  metrics  {}", server.url("/metrics"));
    thread::spawn({
        let chat = chat.clone();
        move || print_notifications(&chat)
    });

    print_step(&format!("Sending {ORDER_COUNT} orders with the topic `orders` and the tag `paid`; {GROUP} fails half"));
    let orders = orders::send_orders(&cluster, "orders", ORDER_COUNT);
    let dead_count = orders.iter().filter(|order| order.cause.is_some()).count();
    wait_until_equal("archived letters", Some(dead_count as u64), || {
        server.get(&format!("groups?group={GROUP}"))["groups"][0]["open"].as_u64()
    });
    chat.wait_for_alert("firing", &[("group", GROUP)]);
    run_and_print(&server, &["groups"]);

    print_step("Support asks about a customer's order, and knows only the user id in its body");
    run_and_print(&server, &["letters", "list", "--contains", &orders[217].user_id]);

    print_step(
        "RocketMQ does not record why a message was dead-lettered, so compare the letters with the consumed orders",
    );
    run_and_print(&server, &["diagnose", "--group", GROUP]);

    print_step("Open the console, or try these in another terminal");
    println!("  export DLQ_WARDEN_URL=http://{} DLQ_WARDEN_TOKEN={ADMIN_TOKEN}", server.address());
    for example in ["letters show 1", "letters list --where '.body.amount > 490'", "incidents"] {
        println!("  {} {example}", server.build_command().get_program().display());
    }
    wait_for_enter("Press Enter to handle the three causes");

    let run_job = |action: &str, condition: &str, options: &[&str]| {
        run_and_print(&server, &[&["letters", action, "--group", GROUP, "--where", condition], options].concat());
    };
    print_step("1. A producer wrote RMB for CNY. Preview the correction, then resend the corrected orders");
    for option in ["--dry-run", "--yes"] {
        run_job("resend", r#".body.currency == "RMB""#, &["--transform", r#".body.currency = "CNY""#, option]);
    }

    print_step(&format!("2. The consumer did not know merchant {NEW_MERCHANT}. Its team adds it; resend the orders"));
    consumer.set_behaviour(orders::accept_new_merchant());
    run_job("resend", &format!(r#".body.merchant == "{NEW_MERCHANT}""#), &["--yes"]);

    print_step("3. An order without an address cannot be delivered. Discard those");
    run_job("discard", ".body.address == null", &["--reason", "No address; refunded", "--yes"]);

    print_step("Waiting for the evidence that the consumer has processed each copy");
    server.wait_for_backlog(GROUP, 0);
    chat.wait_for_alert("resolved", &[("group", GROUP)]);
    run_and_print(&server, &["jobs"]);
    run_and_print(&server, &["groups"]);
    let processed_count = consumer.successful_deliveries().len();
    print_step(&format!("The consumer's own log shows {processed_count} of {ORDER_COUNT} orders as processed"));
    wait_for_enter("Press Enter or Ctrl-C to stop and remove everything");
}

fn print_step(text: &str) {
    println!("\n== {text}");
}

/// Returns immediately if standard input is closed.
fn wait_for_enter(prompt: &str) {
    print_step(prompt);
    stdin().lines().next();
}

/// Prints the command as a shell would take it, and then its output. Panics if it fails.
fn run_and_print(server: &ServerProcess, arguments: &[&str]) {
    let quote = |argument: &&str| if argument.contains(' ') { format!("'{argument}'") } else { argument.to_string() };
    println!("\n$ dlq-warden {}", arguments.iter().map(quote).collect::<Vec<_>>().join(" "));
    let output = server.run_cli(arguments);
    print!("{}{}", output.stdout, output.stderr);
    output.expect_success();
}

fn print_notifications(chat: &MockWebhook) {
    let mut printed_count = 0;
    loop {
        for request in &chat.received_requests()[printed_count..] {
            printed_count += 1;
            for alert in request.alerts() {
                let get_field = |path| alert.pointer(path).and_then(|text| text.as_str()).unwrap_or_default();
                println!(
                    "\n[notification] {} {} ({})\n  {}\n  {}",
                    get_field("/status").to_uppercase(),
                    get_field("/labels/alertname"),
                    get_field("/labels/severity"),
                    get_field("/annotations/summary"),
                    get_field("/generatorURL")
                );
            }
        }
        thread::sleep(Duration::from_millis(20));
    }
}
