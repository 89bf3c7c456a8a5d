//! Reads query strings and path segments, and does the paging and searching that all lists share. Each route sorts its
//! own items.

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::ApiError;
use crate::address::quote;

/// A request's query string. Parameters that `T` does not have are ignored, so a route may take several of these.
pub struct Params<T>(pub T);

/// An extractor for the values of the placeholders in a route's path.
pub struct Segments<T>(pub T);

/// The part of a list that a request asks for. A handler takes it as an extractor.
#[derive(Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// How many items to skip.
    #[param(default = 0)]
    pub offset: usize,
    /// The most items to return.
    #[serde(deserialize_with = "limit")]
    #[param(default = 50, maximum = 1000)]
    pub limit: usize,
    /// Keeps only the items that contain this text, in any case.
    #[serde(deserialize_with = "lower_case")]
    pub search: String,
}

/// The part of a list of messages that a request asks for. Messages come and go, so an offset would not do.
#[derive(Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Cursor {
    /// The `next` of the previous page.
    pub after: Option<String>,
    /// The most messages to return.
    #[serde(deserialize_with = "limit")]
    #[param(default = 50, maximum = 1000)]
    pub limit: usize,
}

/// One page of a list.
#[derive(Serialize, ToSchema)]
pub struct Listing<T> {
    pub items: Vec<T>,
    /// The number of items on all pages together.
    pub total: usize,
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        parse(parts.uri.query().unwrap_or("")).map(Self).map_err(ApiError::bad_request)
    }
}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Segments<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let segments = Path::from_request_parts(parts, state).await.map(|Path(segments)| Self(segments));
        segments.map_err(|_| ApiError::bad_request("the name in the path is not UTF-8; percent-encode its UTF-8 bytes"))
    }
}

impl<S: Sync> FromRequestParts<S> for Page {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        Params::from_request_parts(parts, state).await.map(|Params(page)| page)
    }
}

fn parse<T: DeserializeOwned>(query: &str) -> Result<T, String> {
    // The decoder would put other characters in, and so name something that was not meant.
    if let Some(pair) = query.split('&').find(|pair| percent_decode_str(pair).decode_utf8().is_err()) {
        let name = quote(pair.split_once('=').map_or(pair, |(name, _)| name).as_bytes());
        return Err(format!("the parameter {name} is not UTF-8; percent-encode its UTF-8 bytes"));
    }
    let reader = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
    serde_path_to_error::deserialize(reader).map_err(|it| explain(&it.inner().to_string(), &it.path().to_string()))
}

fn explain(message: &str, name: &str) -> String {
    let field = |start| message.strip_prefix(start).map(|name: &str| name.trim_matches('`'));
    if let Some(name) = field("missing field ") {
        return format!("the parameter {name} is missing; add it to the query string");
    }
    if let Some(name) = field("duplicate field ") {
        return format!("the parameter {name} is there twice; give it once");
    }
    let is_number = ["invalid digit", "cannot parse integer", "number too"].iter().any(|it| message.starts_with(it));
    let why = match message.rsplit_once(", expected ") {
        Some((_, wanted)) if message.starts_with("unknown variant") => format!("wrong value; write {wanted}"),
        _ if is_number => "wrong value; write a whole number, neither negative nor huge".into(),
        _ if message.starts_with("provided string was not `true`") => "wrong value; write true or false".into(),
        _ => message.replace(char::is_control, " "),
    };
    format!("the parameter {name}: {why}")
}

fn limit<'de, D: serde::Deserializer<'de>>(value: D) -> Result<usize, D::Error> {
    let limit = Some(usize::deserialize(value)?).filter(|&limit| limit <= Page::MAX_LIMIT);
    let why = || format!("it is over {}; ask for the rest with offset", Page::MAX_LIMIT);
    limit.ok_or_else(|| serde::de::Error::custom(why()))
}

fn lower_case<'de, D: serde::Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    String::deserialize(value).map(|text| fold(&text))
}

/// Lowers the case letter by letter, since `str::to_lowercase` gives a sigma another form at the end of a word.
fn fold(text: &str) -> String {
    text.chars().flat_map(char::to_lowercase).collect()
}

impl Default for Page {
    fn default() -> Self {
        Self { offset: 0, limit: 50, search: String::new() }
    }
}

impl Default for Cursor {
    fn default() -> Self {
        Self { after: None, limit: Page::default().limit }
    }
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { items: Vec::new(), total: 0 }
    }
}

impl Page {
    pub const MAX_LIMIT: usize = 1000;

    /// Returns whether one of an item's texts contains what is searched for, in any case.
    pub fn matches(&self, texts: &[&str]) -> bool {
        let wanted = self.search.as_bytes();
        let holds = |text: &&str| match text.is_ascii() {
            true => text.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted)),
            false => fold(text).contains(&self.search),
        };
        wanted.is_empty() || texts.iter().any(holds)
    }

    /// Counts the items, and keeps those of this page.
    pub fn of<T>(&self, all: impl Iterator<Item = T>) -> Listing<T> {
        let mut listing = Listing::default();
        all.for_each(|item| self.add(&mut listing, || item));
        listing
    }

    /// Counts one more item, and makes and keeps it only if it falls on this page.
    pub fn add<T>(&self, listing: &mut Listing<T>, item: impl FnOnce() -> T) {
        if listing.total >= self.offset && listing.items.len() < self.limit {
            listing.items.push(item());
        }
        listing.total += 1;
    }
}

impl<T> Listing<T> {
    /// Converts the items. Doing so after paging formats only those of one page.
    pub fn map<U>(self, view: impl FnMut(T) -> U) -> Listing<U> {
        Listing { items: self.items.into_iter().map(view).collect(), total: self.total }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(query: &str) -> Page {
        parse(query).unwrap()
    }

    #[test]
    fn a_page_keeps_its_part_and_counts_the_whole() {
        let part = |query| Some(page(query).of(0..60)).map(|it| (it.items, it.total)).unwrap();
        assert_eq!(part("other=1"), (Vec::from_iter(0..50), 60));
        assert_eq!(part("offset=58&limit=1000"), (vec![58, 59], 60));
        assert_eq!(part("limit=0"), (vec![], 60));
        assert_eq!(part(&format!("offset={}", usize::MAX)), (vec![], 60));
    }

    #[test]
    fn a_search_finds_a_part_of_any_text_in_any_case() {
        assert!(page("search=B+c").matches(&["x", "ab Cd"]) && page("search=%C3%9C").matches(&["grün"]));
        assert!(page("search=").matches(&[]) && !page("search=ab").matches(&["a", "b"]));
    }

    #[test]
    fn a_bad_parameter_is_named() {
        for (query, reason) in [
            ("limit=1001", "the parameter limit: it is over 1000"),
            ("offset=-1", "the parameter offset: wrong value; write a whole number"),
            ("limit=", "the parameter limit: wrong value"),
            ("limit=1&limit=2", "the parameter limit is there twice"),
            ("search=%ff", "the parameter \"search\" is not UTF-8"),
        ] {
            let error = parse::<Page>(query).err().unwrap();
            assert!(error.starts_with(reason), "{error}");
        }
    }
}
