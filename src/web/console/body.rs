//! Formats a message body for display and editing. JSON is only re-indented, so numbers and keys keep their exact text.

use std::fmt::Write;

use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{
    model::{Text, text},
    query::{Body, Charset},
};

/// The maximum size of a body that is shown as text or JSON, or that can be edited.
const MAX_TEXT_BYTES: usize = 256 << 10;
const MAX_HEX_BYTES: usize = 8 << 10;

/// A display format of a body.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BodyView {
    Json,
    Text,
    Gbk,
    Hex,
}

/// A body, or a prefix of it, formatted for display.
#[derive(Debug, Serialize)]
pub struct RenderedBody {
    /// The format of `text`.
    pub view: BodyView,
    /// The views that apply to this body, the default first.
    views: Vec<BodyView>,
    /// The formatted body.
    pub text: String,
    /// The number of body bytes that `text` covers.
    bytes: usize,
}

/// Formats `body` in `requested_view`, or in its default view if that one is absent or does not apply.
pub fn render_body(body: &[u8], requested_view: Option<BodyView>) -> RenderedBody {
    let gbk_text = match Body::classify(body) {
        Body::Json(text, Charset::Gbk) | Body::Text(text, Charset::Gbk) => Some(text),
        _ => None,
    };
    let text = str::from_utf8(body).ok().or(gbk_text.as_deref());
    let json = text.and_then(indent_json);
    let text_view = if gbk_text.is_some() { BodyView::Gbk } else { BodyView::Text };
    let views = match (&json, text) {
        (Some(_), _) => vec![BodyView::Json, text_view, BodyView::Hex],
        (_, Some(text)) if !text.contains('\0') => vec![text_view, BodyView::Hex],
        _ => vec![BodyView::Hex, BodyView::Text, BodyView::Gbk],
    };
    let view = requested_view.filter(|view| views.contains(view)).unwrap_or(views[0]);
    let prefix = &body[..body.len().min(if view == BodyView::Hex { MAX_HEX_BYTES } else { MAX_TEXT_BYTES })];
    let text = match view {
        BodyView::Json => json.unwrap_or_default(),
        BodyView::Text => String::from_utf8_lossy(prefix).into(),
        BodyView::Gbk => encoding_rs::GB18030.decode_without_bom_handling(prefix).0.into(),
        BodyView::Hex => format_hex_dump(prefix),
    };
    RenderedBody { view, views, text, bytes: prefix.len() }
}

fn format_hex_dump(bytes: &[u8]) -> String {
    let mut dump = String::new();
    for (row, bytes) in bytes.chunks(16).enumerate() {
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x} ")).collect();
        let ascii: String =
            bytes.iter().map(|&byte| if matches!(byte, b' '..=b'~') { byte.into() } else { '.' }).collect();
        let _ = writeln!(dump, "{:06x}  {digits:48} {ascii}", row * 16);
    }
    dump
}

/// Returns whether `text` is valid JSON.
pub fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Returns the position at which `text` stops being valid JSON, if it does.
pub fn find_json_error(text: &str) -> Option<Text> {
    let error = serde_json::from_str::<IgnoredAny>(text).err()?;
    let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    // The parser's column counts bytes, up to and including the offending one.
    let index = if error.is_eof() { line.len() } else { line.floor_char_boundary(error.column().saturating_sub(1)) };
    let position = text!("position", line = error.line().max(1), column = line[..index].chars().count() + 1);
    Some(if error.is_eof() { text!("json.incomplete", position) } else { text!("json.invalid", position) })
}

/// Yields each character of valid `json`, except whitespace between tokens, with whether it is inside a string.
fn iterate_significant_chars(json: &str) -> impl Iterator<Item = (char, bool)> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    json.chars().filter_map(move |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        (is_quoted || !character.is_ascii_whitespace()).then_some((character, is_quoted))
    })
}

fn minify_json(json: &str) -> String {
    iterate_significant_chars(json).map(|(character, _)| character).collect()
}

/// Indents `text`. Returns `None` if it is not JSON, or if it or the result is too large.
fn indent_json(text: &str) -> Option<String> {
    if text.len() > MAX_TEXT_BYTES || !is_json(text) {
        return None;
    }
    let (mut output, mut depth, mut previous) = (String::new(), 0, ' ');
    for (character, is_quoted) in iterate_significant_chars(text) {
        let token = if is_quoted { '"' } else { character };
        let (follows_open, is_close) = (matches!(previous, '{' | '['), matches!(token, '}' | ']'));
        depth = depth + usize::from(follows_open) - usize::from(is_close);
        if follows_open != is_close || previous == ',' {
            output += "\n";
            output += &"  ".repeat(depth);
        } else if previous == ':' {
            output.push(' ');
        }
        output.push(character);
        previous = token;
        if output.len() > 4 * MAX_TEXT_BYTES {
            return None;
        }
    }
    Some(output)
}

/// A body that survives a round trip through an HTML form.
pub struct EditableBody {
    original: String,
    /// Whether `original` is minified JSON, which is indented for editing and minified again afterwards.
    is_compact: bool,
    /// The initial value of the form's text area.
    pub text: String,
}

/// Converts all line breaks in `text` to LF. Browsers submit every line break in a form as CR LF.
pub fn normalize_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

impl EditableBody {
    /// Returns `None` unless `body` is UTF-8 without NUL, of at most `MAX_TEXT_BYTES`.
    pub fn from_bytes(body: &[u8]) -> Option<Self> {
        let original = str::from_utf8(body).ok().filter(|text| text.len() <= MAX_TEXT_BYTES && !text.contains('\0'))?;
        let indented = indent_json(original).filter(|_| minify_json(original) == original);
        Some(Self {
            original: original.into(),
            is_compact: indented.is_some(),
            text: indented.unwrap_or_else(|| normalize_newlines(original)),
        })
    }

    /// Converts the `submitted` text to the original's formatting. Returns `None` if the body is unchanged.
    pub fn apply_edit(&self, submitted: &str) -> Option<String> {
        let submitted = Some(normalize_newlines(submitted)).filter(|submitted| *submitted != self.text)?;
        let body = match (self.is_compact && is_json(&submitted), self.original.contains("\r\n")) {
            (true, _) => minify_json(&submitted),
            (_, true) => submitted.replace('\n', "\r\n"),
            _ => submitted,
        };
        (body != self.original).then_some(body)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ORDER: &str =
        r#"{"id":123456789012345678901234567890,"price":1.10,"id":1e400,"note":"a\\\" {,: ","none":[{}]}"#;

    #[test]
    fn indenting_json_preserves_digits_and_duplicate_keys() {
        let expected = "{\n  \"id\": 123456789012345678901234567890,\n  \"price\": 1.10,\n  \"id\": 1e400,\n  \
            \"note\": \"a\\\\\\\" {,: \",\n  \"none\": [\n    {}\n  ]\n}";
        assert_eq!(render_body(ORDER.as_bytes(), None).text, expected);
    }

    #[test]
    fn edit_preserves_original_formatting() {
        for original in [ORDER, "price=1.10\r\nid=7\r\n", "\n{ \"price\": 1.10 }\n"] {
            let editable = EditableBody::from_bytes(original.as_bytes()).unwrap();
            let submitted = editable.text.replace("1.10", "2.20").replace('\n', "\r\n");
            assert_eq!(editable.apply_edit(&submitted), Some(original.replace("1.10", "2.20")));
        }
    }

    #[test]
    fn valid_gbk_opens_as_text() {
        let (text, json) = (render_body(b"\xB6\xA9\xB5\xA5 7", None), render_body(b"[\"\xB6\xA9\xB5\xA5\"]", None));
        assert_eq!((text.view, &*text.text), (BodyView::Gbk, "订单 7"));
        assert_eq!((json.view, &*json.text), (BodyView::Json, "[\n  \"订单\"\n]"));
    }

    #[test]
    fn json_error_position_counts_characters() {
        assert_eq!(find_json_error("{\n \"城市\"：1}").unwrap(), "not valid JSON at line 2, column 6");
        assert_eq!(find_json_error("[1").unwrap(), "the JSON ends too early, at line 1, column 3");
        assert_eq!(find_json_error("[1]"), None);
    }

    #[test]
    fn rendered_body_size_is_bounded() {
        let deep = "[".repeat(MAX_TEXT_BYTES / 2) + &"]".repeat(MAX_TEXT_BYTES / 2);
        assert_eq!(render_body(deep.as_bytes(), Some(BodyView::Json)).view, BodyView::Text);
        assert_eq!(render_body(&vec![b'a'; 4 << 20], None).text.len(), MAX_TEXT_BYTES);
        assert_eq!(render_body(&vec![0xFF; 4 << 20], None).bytes, MAX_HEX_BYTES);
        assert_eq!(render_body(b"\xB6\xA9\xB5\xA5", Some(BodyView::Gbk)).text, "订单");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(8), ..ProptestConfig::default() })]

        #[test]
        fn unmodified_body_produces_no_edit(original in r#"[\r\n \[\]{}":,\\1a订]{0,12}"#) {
            let editable = EditableBody::from_bytes(original.as_bytes()).unwrap();
            prop_assert_eq!(editable.apply_edit(&editable.text.replace('\n', "\r\n")), None);
        }
    }
}
