//! Compiles the testbed's Java programs, and starts their JVMs.

use std::{fs, num::NonZeroU64, path::Path, process::Command, sync::LazyLock};

use rustix::thread::set_current_timer_slack;

use crate::{
    cache::CachedDirectory,
    process::{run_command, write_file},
    rpc::RpcProcess,
};

macro_rules! sources {
    ($($directory:literal / $name:literal),*) => {
        &[$(($name, include_str!(concat!("../java/", $directory, "/", $name)))),*]
    };
}

/// File names and contents.
type Sources = &'static [(&'static str, &'static str)];

/// How late a JVM's timers may fire. An idle broker or producer polls every few milliseconds, and a test run has many.
/// Without slack, their wakeups take a quarter of the CPU.
const TIMER_SLACK_NANOS: Option<NonZeroU64> = NonZeroU64::new(25_000_000);

const POM: &str = include_str!("../java/pom.xml");
const COMMON_SOURCES: Sources =
    sources!["common" / "RpcServer.java", "common" / "Listeners.java", "common" / "Loopback.java"];

/// One of the testbed's Java programs, with the RocketMQ release that it runs on.
#[derive(Clone, Copy)]
pub(crate) enum Program {
    /// A name server, broker or proxy.
    Server(&'static str),
    /// The remoting clients: producers, consumers and the admin transport.
    Driver(&'static str),
    /// The gRPC consumers.
    GrpcDriver,
    /// The rocketmq-spring consumers.
    SpringDriver,
}

impl Program {
    /// Returns the main class, the RocketMQ release and the source files.
    fn describe(self) -> (&'static str, &'static str, Sources) {
        match self {
            Self::Server(release) => ("Server", release, sources!["server" / "Server.java"]),
            Self::Driver(release) => (
                "Driver",
                release,
                sources![
                    "driver" / "Driver.java",
                    "driver" / "Sender.java",
                    "driver" / "Consumers.java",
                    "driver" / "Baselines.java",
                    "remoting" / "RemotingClients.java"
                ],
            ),
            Self::GrpcDriver => ("GrpcDriver", "5.2.2", sources!["grpc" / "GrpcDriver.java"]),
            Self::SpringDriver => (
                "SpringDriver",
                "2.3.6",
                sources![
                    "spring" / "SpringDriver.java",
                    "spring" / "FailureReporter.java",
                    "remoting" / "RemotingClients.java"
                ],
            ),
        }
    }

    /// Returns the POM that lists the program's jars, and the profile to activate in it.
    fn select_pom(self) -> (&'static str, Option<String>) {
        match self {
            Self::Server(release) | Self::Driver(release) => (POM, Some(format!("rocketmq-{}", &release[..1]))),
            Self::GrpcDriver => (POM, Some("grpc".into())),
            Self::SpringDriver => (include_str!("../java/spring/pom.xml"), None),
        }
    }

    /// Downloads RocketMQ's jars unless they are cached, and returns their class path entry.
    fn fetch_jars(self) -> String {
        let (_, release, _) = self.describe();
        let (pom, profile) = self.select_pom();
        let jars = CachedDirectory::new(&format!("jars-{release}"), pom).get_or_build(|directory| {
            eprintln!("Fetching RocketMQ {release} with Maven; this happens once.");
            write_file(directory.join("pom.xml"), pom);
            run_command(
                Command::new("mvn")
                    .current_dir(directory)
                    .args(["-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=."])
                    .args(profile.map(|profile| format!("-P{profile}")))
                    .arg(format!("-Drelease={release}")),
            );
        });
        format!("{}/*", jars.display())
    }

    /// Compiles the program unless it is cached, and returns its full class path.
    fn build_class_path(self) -> String {
        let (main_class, release, sources) = self.describe();
        let jars = self.fetch_jars();
        let classes = CachedDirectory::new(&format!("{main_class}-{release}"), (&jars, COMMON_SOURCES, sources))
            .get_or_build(|directory| {
                let mut javac = Command::new("javac");
                // The `path` and `classfile` lints would only report problems in third-party jars.
                javac.current_dir(directory).args([
                    "-J-XX:TieredStopAtLevel=1",
                    "-Xlint:all,-path,-classfile",
                    "-Werror",
                ]);
                javac.args(["--release", "25", "-cp", &jars]);
                for (name, text) in COMMON_SOURCES.iter().chain(sources) {
                    write_file(directory.join(name), text);
                    javac.arg(name);
                }
                run_command(&mut javac);
            });
        format!("{jars}:{}", classes.display())
    }

    /// The directory of the program's class data sharing archive for this JDK, which makes later starts much faster.
    fn class_archive(self) -> CachedDirectory {
        static JDK: LazyLock<String> = LazyLock::new(|| run_command(Command::new("java").arg("--version")));
        let (main_class, release, _) = self.describe();
        CachedDirectory::new(&format!("archive-{main_class}-{release}"), (self.select_pom().0, &*JDK))
    }

    /// Archives the classes that the JVM in `home` has loaded so far, unless an archive exists.
    pub fn archive_classes(self, home: &Path) {
        self.class_archive().get_or_build(|directory| {
            // The JVM is still writing the list, so its last line may be incomplete.
            let list = fs::read_to_string(home.join("classes")).unwrap_or_default();
            write_file(directory.join("classes"), list.rsplit_once('\n').unwrap_or_default().0);
            run_command(
                Command::new("java")
                    .current_dir(directory)
                    .args(["-Xshare:dump", "-XX:+UseSerialGC", "-XX:SharedClassListFile=classes"])
                    .args(["-XX:SharedArchiveFile=classes.jsa", "-cp", &self.fetch_jars()]),
            );
        });
    }
}

/// The options that all JVMs of one cluster share.
#[derive(Clone, Default)]
pub(crate) struct JvmOptions {
    /// Favours throughput over startup time.
    pub full_jit: bool,
    /// Additional system properties, as `name=value`.
    pub properties: Vec<String>,
}

impl JvmOptions {
    /// Starts `program`, which writes only inside `home`.
    pub fn start_jvm(&self, program: Program, home: &Path, arguments: &[&str]) -> Jvm {
        // Only these host names resolve, so that no client can reach another machine by name.
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        write_file(home.join("hosts"), format!("127.0.0.1 localhost {host}\n"));
        let logback = include_str!("../java/logback.xml");
        write_file(home.join("conf/logback.xml"), logback);
        // 4.x requires these file names, and uses logback under its original package name.
        for name in ["conf/logback_namesrv.xml", "conf/logback_broker.xml"] {
            write_file(home.join(name), logback.replace("org.apache.rocketmq.logging.", ""));
        }
        let mut java = Command::new("java");
        java.current_dir(home).env("ROCKETMQ_HOME", home).env("RMQ_PROXY_HOME", home);
        for inherited in ["NAMESRV_ADDR", "JAVA_TOOL_OPTIONS", "GRPC_PROXY_EXP"] {
            java.env_remove(inherited);
        }
        java.args(["-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx2g", "-Xss512k"]);
        if self.full_jit {
            java.args(["-Xms512m", "-Xmn256m"]);
        } else {
            // At the default thresholds, a third of the startup goes to compiling code that never runs again.
            java.args(["-Xms160m", "-Xmn96m", "-XX:TieredStopAtLevel=1", "-XX:CompileThresholdScaling=5"]);
            java.arg("-XX:+UseTransparentHugePages");
            java.args(["-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"]);
        }
        for package in ["java.nio", "java.lang", "java.net", "sun.nio.ch", "jdk.internal.ref", "jdk.internal.misc"] {
            java.arg(format!("--add-opens=java.base/{package}=ALL-UNNAMED"));
        }
        // RocketMQ calls native code through JNA and Netty, and accesses memory through `Unsafe`.
        java.args(["--enable-native-access=ALL-UNNAMED", "--sun-misc-unsafe-memory-access=allow"]);
        java.arg(match program.class_archive().path_if_built() {
            Some(directory) => format!("-XX:SharedArchiveFile={}/classes.jsa", directory.display()),
            None => "-XX:DumpLoadedClassList=classes".into(),
        });
        let home_text = home.display();
        let properties = [
            &format!("user.home={home_text}"),
            &format!("java.io.tmpdir={home_text}"),
            &format!("jdk.net.hosts.file={home_text}/hosts"),
            &format!("rmq.logback.configurationFile={home_text}/conf/logback.xml"),
            &format!("logback.configurationFile={home_text}/conf/logback_broker.xml"),
            "java.net.preferIPv4Stack=true",
            // By default, every server spends a second generating a self-signed certificate.
            "tls.server.mode=disabled",
            "io.netty.leakDetection.level=disabled",
            "rocketmq.client.logLevel=ERROR",
            "rocketmq.client.rebalance.waitInterval=1000",
            "rocketmq.client.rebalance.lockInterval=2000",
        ];
        let properties = properties.into_iter().chain(self.properties.iter().map(String::as_str));
        java.args(properties.map(|property| format!("-D{property}")));
        java.args(["-cp", &program.build_class_path(), program.describe().0]).args(arguments);
        // A child process inherits the slack of the thread that starts it.
        set_current_timer_slack(TIMER_SLACK_NANOS.filter(|_| !self.full_jit)).expect("cannot set the timer slack");
        let jvm = Jvm::start(&mut java, &home.join("log"));
        set_current_timer_slack(None).expect("cannot reset the timer slack");
        jvm
    }
}

/// A JVM that runs one of the programs.
pub(crate) type Jvm = RpcProcess;
