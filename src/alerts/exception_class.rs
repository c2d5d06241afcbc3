//! Chooses the exception class that a notification names.
//!
//! An application can report any text as `exception`, so only what has the form of an error's type may leave the store.

use std::{cmp::Reverse, collections::BTreeMap};

const MAX_CLASS_BYTES: usize = 200;
/// `Http404Error` and `X509Error` have three. More are probably an id.
const MAX_CONSECUTIVE_DIGITS: usize = 3;
const ERROR_WORDS: [&str; 9] =
    ["exception", "error", "errors", "err", "errno", "throwable", "failure", "fault", "timeout"];

/// Returns the most frequent class among `exceptions`, with its count. Text that names no class is left out.
pub(super) fn find_commonest_class<'a>(exceptions: impl Iterator<Item = &'a str>) -> Option<(&'a str, usize)> {
    let mut counts = BTreeMap::new();
    for class in exceptions.filter_map(extract_class) {
        *counts.entry(class).or_default() += 1;
    }
    counts.into_iter().min_by_key(|(_, count)| Reverse(*count))
}

/// Returns the class in `exception`, which may continue with `: ` and a message, as Java's `toString` does.
fn extract_class(exception: &str) -> Option<&str> {
    let class = exception.split_once(": ").map_or(exception, |(class, _)| class);
    // Go writes a pointer type with an asterisk.
    let path = class.strip_prefix('*').unwrap_or(class);
    let segments = Vec::from_iter(path.split("::").flat_map(|part| part.split(['.', '$'])));
    let (name, packages) = segments.split_last()?;
    let words = split_words(name);
    let has_error_word = words.iter().any(|word| ERROR_WORDS.iter().any(|known| known.eq_ignore_ascii_case(word)));
    let is_qualified = path != class || packages.len() >= 2;
    let is_pascal_case = words.len() >= 2 && words.iter().all(|word| word.starts_with(char::is_uppercase));
    let is_class = class.len() <= MAX_CLASS_BYTES
        && segments.iter().all(|segment| is_identifier(segment))
        && (has_error_word || (is_qualified && is_pascal_case));
    is_class.then_some(class)
}

/// Whether `text` is in camel case or lower snake case, as the names of types and packages are.
fn is_identifier(text: &str) -> bool {
    text.starts_with(|character: char| character.is_ascii_alphabetic())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && text.contains(char::is_lowercase)
        && !(text.contains('_') && text.contains(char::is_uppercase))
        && text
            .split(|character: char| !character.is_ascii_digit())
            .all(|digits| digits.len() <= MAX_CONSECUTIVE_DIGITS)
}

/// Splits `name` at underscores, and before each capital that is followed by a lower-case letter.
fn split_words(name: &str) -> Vec<&str> {
    let starts_word = |pair: &[u8]| pair[0].is_ascii_uppercase() && pair[1].is_ascii_lowercase();
    let mut bounds = vec![0];
    bounds.extend(
        name.as_bytes().windows(2).enumerate().skip(1).filter(|(_, pair)| starts_word(pair)).map(|(index, _)| index),
    );
    bounds.push(name.len());
    bounds.windows(2).flat_map(|range| name[range[0]..range[1]].split('_')).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn type_names_of_common_languages_are_classes() {
        for class in [
            "java.lang.IllegalArgumentException",
            "java.io.IOException",
            "org.springframework.web.client.HttpClientErrorException$NotFound",
            "software.amazon.awssdk.services.s3.model.S3Exception",
            "com.shop.UnknownCurrency",
            "*errors.errorString",
            "*net.OpError",
            "*orders.UnknownCurrency",
            "context.deadlineExceededError",
            "syscall.Errno",
            "KeyError",
            "std::runtime_error",
        ] {
            assert_eq!(extract_class(class), Some(class));
        }
        assert_eq!(extract_class("java.lang.Exception: unknown currency RMB"), Some("java.lang.Exception"));
    }

    #[test]
    fn values_from_a_body_are_not_classes() {
        for text in [
            "unknown currency RMB",
            "RMB",
            "ORDER217",
            "ORDER-217",
            "ERR_NEW_MERCHANT",
            "error_RMB",
            "RMB.Error",
            "Error13800000000",
            "order20270107.NotFoundError",
            "BuyerName",
            "first.last",
            "mail.example.com",
            "buyer@example.com",
            "买家Error",
            "Error:RMB",
            "Error(RMB)",
            "java.lang.Exception\nRMB",
            "buyer: not found",
            "",
            "*",
        ] {
            assert_eq!(extract_class(text), None, "{text}");
        }
    }

    #[test]
    fn messages_do_not_split_a_class_and_other_text_does_not_count() {
        let exceptions = ["RMB", "RMB", "RMB", "AError", "KeyError: a", "KeyError: b"];
        assert_eq!(find_commonest_class(exceptions.into_iter()), Some(("KeyError", 2)));
        assert_eq!(find_commonest_class(["RMB"].into_iter()), None);
    }
}
