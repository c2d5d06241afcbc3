//! A minimal WebDriver client that finds controls by their visible text.

use std::{fs, path::Path, process::Command, thread};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::{Process, allocate_port, create_temp_directory, http_client, run_command, wait_until, wait_until_some};

pub const DESKTOP_WIDTH: u32 = 1280;
pub const PHONE_WIDTH: u32 = 375;
pub const ENTER: char = '\u{e007}';

const CHROMIUM_FLAGS: [&str; 7] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

/// A headless Chromium session. Dropping it ends the browser and its driver.
pub struct Browser {
    session_url: String,
    _driver: Process,
    _temp_directory: TempDir,
}

fn send_webdriver_command(url: &str, body: &Value) -> Result<Value, Value> {
    let response = http_client().post(url).json(body).send().expect("a response from chromedriver");
    let is_success = response.status().is_success();
    let value = response.json::<Value>().unwrap()["value"].take();
    if is_success { Ok(value) } else { Err(value) }
}

impl Browser {
    /// Starts a browser whose viewport is `width` pixels wide.
    pub fn start(width: u32) -> Self {
        crate::console::browser_limit::acquire_permit();
        let (temp_directory, port) = (create_temp_directory("browser"), allocate_port());
        let mut command = Command::new("chromedriver");
        let driver = Process::spawn(command.arg(format!("--port={port}")), &temp_directory.path().join("log"));
        let url = format!("http://127.0.0.1:{port}");
        wait_until("chromedriver", || http_client().get(format!("{url}/status")).send().is_ok());

        let mut flags: Vec<_> = CHROMIUM_FLAGS.map(String::from).into();
        flags.push(format!("--user-data-dir={}", temp_directory.path().join("profile").display()));
        // With a pipe, the browser exits when its driver does.
        flags.push("--remote-debugging-pipe".into());
        flags.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".into()));
        // The headless shell renders as the full browser does, for half the CPU time.
        let binary = run_command(Command::new("sh").args(["-c", "command -v chromium-headless-shell"]));
        let capabilities = json!({
            "browserName": "chrome-headless-shell",
            "goog:chromeOptions": {"binary": binary.trim(), "args": flags},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        });
        let started =
            send_webdriver_command(&format!("{url}/session"), &json!({"capabilities": {"alwaysMatch": capabilities}}))
                .unwrap();
        let session = format!("{url}/session/{}", started["sessionId"].as_str().unwrap());
        let browser = Self { session_url: session, _driver: driver, _temp_directory: temp_directory };
        browser.set_viewport_width(width);
        browser
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, Value> {
        send_webdriver_command(&format!("{}/{path}", self.session_url), &body)
    }

    fn send_devtools_command(&self, command: &str, parameters: Value) -> Value {
        self.post("goog/cdp/execute", json!({"cmd": command, "params": parameters})).unwrap()
    }

    pub fn set_viewport_width(&self, width: u32) {
        let metrics = json!({"width": width, "height": 760, "deviceScaleFactor": 1, "mobile": false});
        self.send_devtools_command("Emulation.setDeviceMetricsOverride", metrics);
        self.send_devtools_command("Emulation.setScrollbarsHidden", json!({"hidden": true}));
    }

    /// Emulates `prefers-color-scheme`; `scheme` is `light` or `dark`.
    pub fn set_color_scheme(&self, scheme: &str) {
        self.send_devtools_command(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    pub fn open_url(&self, url: &str) {
        self.post("url", json!({"url": url})).unwrap();
    }

    /// Returns the value of the JavaScript `expression`, or null while a page is loading.
    pub fn evaluate_script(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({"script": format!("return {expression}"), "args": []})).unwrap_or_default()
    }

    pub fn get_page_text(&self) -> String {
        self.evaluate_script("document.body.innerText").as_str().unwrap_or_default().into()
    }

    pub fn wait_for_text(&self, text: &str) {
        wait_until(&format!("{text:?} on the page"), || self.get_page_text().contains(text));
    }

    /// Waits for the response to a form that the script has submitted, as WebDriver does for a navigation.
    fn wait_for_submission(&self) {
        wait_until("the form's response", || {
            self.evaluate_script("!document.querySelector('form[aria-busy]')") == true
        });
    }

    /// Retries while the element is missing, or is stale because a live region was just replaced.
    fn act_on_element(&self, xpath: &str, action: &str, body: &Value) {
        wait_until_some(xpath, || {
            let found = self.post("elements", json!({"using": "xpath", "value": xpath})).ok()?;
            let mut ids = found.as_array()?.iter().filter_map(|element| element.as_object()?.values().next()?.as_str());
            ids.find_map(|id| self.post(&format!("element/{id}/{action}"), body.clone()).ok())
        });
        self.wait_for_submission();
    }

    /// Clicks the control whose text or `aria-label` equals `label`.
    pub fn click_control(&self, label: &str) {
        let controls = "self::a or self::button or self::summary or self::input";
        self.click_element(&format!("//*[{controls}][normalize-space()='{label}' or @aria-label='{label}']"));
    }

    /// Clicks the first element of `xpath` that can be clicked.
    pub fn click_element(&self, xpath: &str) {
        self.act_on_element(xpath, "click", &json!({}));
    }

    /// Replaces the value of the field `name` with `text`.
    pub fn fill_field(&self, name: &str, text: &str) {
        let field = format!("//*[@name='{name}']");
        self.act_on_element(&field, "clear", &json!({}));
        self.act_on_element(&field, "value", &json!({"text": text}));
    }

    /// Types `keys` into the focused element.
    pub fn type_keys(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>()});
        self.post("actions", json!({"actions": [keyboard]})).unwrap();
    }

    /// Opens `url` with `token` in the fragment, and waits until the session has started.
    pub fn sign_in(&self, url: &str, token: &str) {
        self.open_url(&format!("{url}#token={token}"));
        wait_until("a signed-in page", || self.evaluate_script("!!document.querySelector('#sections')") == true);
    }

    /// Returns the script errors and content security policy violations since the previous call.
    pub fn take_console_errors(&self) -> Vec<Value> {
        let log = self.post("se/log", json!({"type": "browser"})).unwrap();
        log.as_array().unwrap().iter().filter(|entry| entry["source"] != "network").cloned().collect()
    }

    pub fn save_screenshot(&self, file: &Path) {
        let size = self.evaluate_script("[innerWidth, document.documentElement.scrollHeight]");
        let clip = json!({"x": 0, "y": 0, "width": size[0], "height": size[1], "scale": 1});
        let image =
            self.send_devtools_command("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip}));
        fs::write(file, BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap()).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- {}\n{}", self.evaluate_script("location.href"), self.get_page_text());
        }
        let _ = http_client().delete(&self.session_url).send();
    }
}
