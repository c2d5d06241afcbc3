use std::collections::BTreeMap;

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use serde_json::{Value, json};

use super::{Redactor, RedactorBuilder, Rules, WithheldReason};
use crate::{
    config::{RedactConfig, RedactPattern::*},
    model::{Edit, Failure},
    query::{Body, Document},
};

const FIELDS: [&str; 3] = ["cardNo", "name", "住址"];
/// Values whose text must not change.
const UNTOUCHED_FIELDS: &str = r#""id" : 9007199254740993,"price":19.90,"at":1799377297000,"city":"\u676d\u5dde""#;

/// Returns the redactor of a message with `body`, which hides `fields` and every pattern.
fn build_redactor(fields: &[&str], body: &[u8]) -> Redactor {
    let fields = fields.iter().map(|name| name.to_string()).collect();
    let config = RedactConfig { fields, patterns: vec![CardNumber, CnMobile, CnIdNumber, Email] };
    let mut builder = RedactorBuilder::new(Rules::new(&config));
    if builder.needs_record() {
        builder.add_edit(&Edit { body: Some(Bytes::copy_from_slice(body)), ..Edit::default() });
    }
    builder.finish()
}

fn redact_body(fields: &[&str], body: impl AsRef<[u8]>) -> Result<String, WithheldReason> {
    let redacted = build_redactor(fields, body.as_ref()).redact_body(Bytes::copy_from_slice(body.as_ref()))?;
    Ok(String::from_utf8(redacted.into()).unwrap())
}

fn redact_quote(body: impl AsRef<[u8]>, quote: &str) -> String {
    let mut text = quote.into();
    build_redactor(&FIELDS, body.as_ref()).redact_text(&mut text);
    text
}

#[test]
fn patterns_are_found_in_each_spelling() {
    for (text, expected) in [
        ("卡号4111111111111111。", "卡号****1111。"),
        ("ORDER-1042-4111-1111-1111-1111", "ORDER-1042-****1111"),
        ("6222 0212 3456 7890 123", "****0123"),
        ("4111 1111 1111 1112", "****1112"),
        ("3782 822463 10005", "****0005"),
        ("+86 138-0013-8000, 13800138001", "+****8000, ****8001"),
        ("１３８００１３８０００", "****"),
        ("11010519491231002X/110105 19491231 0021", "****002X/****0021"),
        ("请联系end.user+pay@mail.example.cn谢谢", "请联系****谢谢"),
        ("to=ops%40example.com&n=1", "to=****&n=1"),
        ("<a>ops&#64;example.com</a>", "<a>****</a>"),
        (r#"{"a":"\u00313800138000"#, r#"{"a":"****"#),
        ("50%4111111111111111", "50%****1111"),
    ] {
        assert_eq!(redact_body(&[], text).unwrap(), expected);
    }
    for text in ["202701021504050000417", "2027-01-08 03:01:37", "at 1799377297000", "id 4111111111111112", "a@b", ""] {
        assert_eq!(redact_body(&[], text).unwrap(), text);
    }
}

#[test]
fn json_changes_only_in_its_hidden_values() {
    for (body, expected) in [
        (r#"{ "CARD_NO" : 6222021234567890, "n": 1.50 }"#, r#"{ "CARD_NO" : "****7890", "n": 1.50 }"#),
        (r#"[{"a":{"Name":{"x":["访客",true]}}}]"#, r#"[{"a":{"Name":"****"}}]"#),
        (
            r#"{"n\u0061me":"a long password","name":null,"name":false}"#,
            r#"{"n\u0061me":"****","name":null,"name":"****"}"#,
        ),
        (r#"{"cardNo":"1234567890","user.name":7}"#, r#"{"cardNo":"****","user.name":"****"}"#),
        (r#"{"p":"{\"name\": \"访客\",\"n\":1.0}"}"#, r#"{"p":"{\"name\": \"****\",\"n\":1.0}"}"#),
        (r#"{"p":"log: {\"name\":\"End User\",\"n\""}"#, r#"{"p":"log: {\"name\":\"****"}"#),
        (r#"{"note":"收件人住址：西湖路 1 号"}"#, r#"{"note":"收件人住址：****"}"#),
        (r#"{"13800138000":[1.3800138E10,0.4111111111111111]}"#, r#"{"****8000":["****8000",0.4111111111111111]}"#),
        (
            r#"{"name":"访客","note":"给访客","qty":1,"cardNo":1}"#,
            r#"{"name":"****","note":"给****","qty":1,"cardNo":"****"}"#,
        ),
        ("\u{feff}\"13800138000\"", "\u{feff}\"****8000\""),
    ] {
        assert_eq!(redact_body(&FIELDS, body).unwrap(), expected);
    }
}

#[test]
fn body_that_cannot_be_redacted_is_withheld() {
    let many_names = json!(Vec::from_iter((0..40_000).map(|index| json!({"name": format!("name-{index}")}))));
    assert_eq!(redact_body(&[], b"\0\x01"), Err(WithheldReason::Binary));
    assert_eq!(redact_body(&[], b"\x12\x104111111111111111"), Err(WithheldReason::Binary));
    assert_eq!(redact_body(&FIELDS, "<name>访客</name>"), Err(WithheldReason::Unparsable));
    assert_eq!(redact_body(&FIELDS, "[".repeat(300) + &"]".repeat(300)), Err(WithheldReason::Unparsable));
    assert_eq!(redact_body(&[], " ".repeat(9 << 20)), Err(WithheldReason::TooLarge));
    assert_eq!(redact_body(&FIELDS, many_names.to_string()), Err(WithheldReason::TooLarge));
    assert_eq!(redact_quote(many_names.to_string(), "name-39999"), "****");
}

#[test]
fn quotes_of_a_hidden_field_are_hidden() {
    let body = r#"{"name":["End User","收货方"],"cardNo":"737"}"#;
    for (quote, expected) in [
        ("user END-USER, cvv737", "user ****, cvv****"),
        (r"用户\u6536\u8d27\u65b9不存在", "用户****不存在"),
        ("q=%E6%94%B6%E8%B4%A7%E6%96%B9", "q=****"),
        ("ORDER-17375 endusers", "ORDER-17375 endusers"),
        ("4111111111111111 737", "****1111 ****"),
    ] {
        assert_eq!(redact_quote(body, quote), expected);
    }
    assert_eq!(redact_quote(r#"{"name":["收货方", "#, "ORDER-1 收货方"), "ORDER-1 ****");
    assert_eq!(redact_quote(b"\0\x08End User\x01", "ORDER-1: End User"), "ORDER-1: ****");
}

#[test]
fn failure_message_that_was_cut_inside_a_value_hides_its_end() {
    let message = format!("{} 411111111111111", "x".repeat(Failure::MAX_MESSAGE_CHARS - 16));
    let failure = Failure { exception: "com.shop.BadCard".into(), message: Some(message), host: None };
    let Failure { exception, message, .. } = build_redactor(&FIELDS, b"{}").redact_failure(failure);
    assert_eq!((&*exception, message.unwrap().trim_start_matches('x')), ("com.shop.BadCard", "****"));
}

fn generate_text(random: &mut Xoshiro256PlusPlus, alphabet: &str, length: usize) -> String {
    let characters = Vec::from_iter(alphabet.chars());
    (0..length).map(|_| *characters.choose(random).unwrap()).collect()
}

/// Returns a value of one of the patterns.
fn generate_pattern_value(random: &mut Xoshiro256PlusPlus) -> String {
    let digits = generate_text(random, "0123456789", 14);
    match random.random_range(0..5) {
        0 => {
            let weigh_digit = |(index, digit): (usize, u8)| match (index % 2, digit - b'0') {
                (0, digit) => digit * 2 % 10 + digit / 5,
                (_, digit) => digit,
            };
            let sum: u8 = format!("4{digits}").bytes().enumerate().map(weigh_digit).sum();
            format!("4{digits}{}", (10 - sum % 10) % 10)
        }
        1 => format!("62220{digits}"),
        2 => format!("13{}", &digits[..9]),
        3 => format!("3301{}19880214{}{}", &digits[..2], &digits[2..5], generate_text(random, "0123456789X", 1)),
        _ => format!("{}@example.com", generate_text(random, "abcdefghijk", 10)),
    }
}

/// Returns `value`, perhaps with separators between its digits.
fn insert_separators(random: &mut Xoshiro256PlusPlus, value: &str) -> String {
    let (separator, group_length) = (*["", " ", "-"].choose(random).unwrap(), random.random_range(3..7));
    let groups = value.as_bytes().chunks(group_length).map(|group| str::from_utf8(group).unwrap());
    if value.contains('@') { value.into() } else { Vec::from_iter(groups).join(separator) }
}

/// Returns `text` as a JSON string in which some characters are escaped.
fn encode_string(random: &mut Xoshiro256PlusPlus, text: &str) -> String {
    let escape_ratio = *[0.0, 0.2].choose(random).unwrap();
    let encode_character = |character: char| match character {
        _ if random.random_bool(escape_ratio) => format!("\\u{:04X}", u32::from(character)),
        '"' | '\\' => format!("\\{character}"),
        _ => character.into(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(encode_character)))
}

/// Nests `json` in arrays, objects and strings.
fn nest_json(random: &mut Xoshiro256PlusPlus, mut json: String) -> String {
    for _ in 0..random.random_range(0..5) {
        json = match random.random_range(0..3) {
            0 => format!("[1, {json}]"),
            1 => format!("{{\"data\" :{json} }}"),
            _ => encode_string(random, &json),
        };
    }
    json
}

/// Returns every name and scalar in `text` without separators, with each level of embedded JSON decoded.
fn flatten_text(text: &str) -> String {
    match serde_json::from_str(text) {
        Ok(Value::String(text)) => flatten_text(&text),
        Ok(Value::Array(items)) => items.iter().map(|item| flatten_text(&item.to_string()) + ",").collect(),
        Ok(Value::Object(fields)) => fields
            .iter()
            .map(|(name, value)| format!("{},{},", flatten_text(name), flatten_text(&value.to_string())))
            .collect(),
        _ => text.replace([' ', '-'], "").to_lowercase(),
    }
}

#[test]
fn no_planted_value_survives() {
    for seed in 0..1000 {
        let random = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
        let pattern_value = generate_pattern_value(random);
        let spelled_value = insert_separators(random, &pattern_value);
        let pattern_json = match random.random_range(0..3) {
            0 if pattern_value.bytes().all(|byte| byte.is_ascii_digit()) => pattern_value.clone(),
            1 => format!("{{{}: 1}}", encode_string(random, &spelled_value)),
            _ => encode_string(random, &format!("联系 {spelled_value}。")),
        };
        let (alphabet, length) =
            (*["mnpqrstuvwxyz", "赵钱孙李周吴郑王", "0123456789"].choose(random).unwrap(), random.random_range(9..90));
        let secret = format!("7{}", generate_text(random, alphabet, length));
        let secret_json = if secret.len() < 19 && secret.parse::<u64>().is_ok() {
            secret.clone()
        } else {
            encode_string(random, &secret)
        };
        let field_name = *["cardNo", "CARDNO", "card_no", "Name", "住址"].choose(random).unwrap();
        let field = format!("{{{}:{}}}", encode_string(random, field_name), nest_json(random, secret_json));
        let text = format!(
            "{{\"a\":{},{UNTOUCHED_FIELDS},\"b\":{},\"c\":\"订单\"}}",
            nest_json(random, field),
            nest_json(random, pattern_json)
        );
        let body =
            if seed % 3 == 0 { encoding_rs::GBK.encode(&text).0.into_owned() } else { text.clone().into_bytes() };

        let quote = format!("cannot charge {} for {spelled_value}", secret.to_uppercase());
        let redactor = build_redactor(&FIELDS, &body);
        let document = redactor.redact_document(Document {
            body: Some(body.into()),
            keys: quote.split(' ').map(String::from).collect(),
            tag: Some(secret.clone()),
            properties: vec![
                (spelled_value, quote.clone()),
                ("json".into(), format!("[{}]", encode_string(random, &quote))),
            ],
            failure: Some(Failure { exception: quote.clone(), message: Some(quote), host: None }),
            ..Document::default()
        });
        let Body::Json(redacted, _) = Body::classify(document.body.as_ref().unwrap()) else {
            panic!("seed {seed}: {text}")
        };
        assert!(redacted.contains(UNTOUCHED_FIELDS) && redacted.ends_with("\"订单\"}"), "seed {seed}: {redacted}");
        assert!(document.keys.starts_with(&["cannot".into(), "charge".into()]), "seed {seed}");
        let properties = BTreeMap::from_iter(document.properties);
        let visible = flatten_text(
            &json!([redacted, document.keys.join(" "), document.tag, properties, document.failure]).to_string(),
        );
        // Only the last four characters of a number may remain, so no nine consecutive ones do.
        for value in [secret.as_str(), pattern_value.trim_end_matches("@example.com")]
            .map(|value| Vec::from_iter(value.to_lowercase().chars()))
        {
            let survivor = value.windows(9).map(String::from_iter).find(|part| visible.contains(part));
            assert_eq!(survivor, None, "seed {seed}: {text} became {visible}");
        }
    }
}
