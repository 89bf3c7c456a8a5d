//! Adds a file's streams and their durable consumers. One that is there already is never changed, since lower limits
//! would remove messages.

use std::sync::Arc;

use axum::http::StatusCode;

use super::{Import, PART_WAY};
use crate::access::User;
use crate::backoffice::definitions::named;
use crate::backoffice::definitions::streams::{ConsumerEntry, StreamEntry};
use crate::backoffice::error::ApiError;
use crate::backoffice::streams::{store, survey};
use crate::catalog::CatalogError;
use crate::catalog::stream::{Action, Stream, StreamConfig, StreamRequest};

impl Import<'_> {
    pub(super) async fn streams(&mut self, entries: Vec<StreamEntry>) -> Result<(), ApiError> {
        for StreamEntry { user, config, consumers } in entries {
            let what = named("stream", &config.name);
            match self.stream(&what, user, config).await {
                Ok(stream) => self.consumers(stream, consumers).await?,
                Err(error) => self.skip_or_stop(&what, error)?,
            }
        }
        Ok(())
    }

    async fn stream(
        &mut self,
        what: &str,
        user: Option<Arc<str>>,
        config: StreamConfig,
    ) -> Result<Arc<Stream>, ApiError> {
        let name = config.name.clone();
        let old = self.office.look(move |it| it.catalog().find_stream(&name).cloned()).await?;
        let is_new = old.is_none();
        let stream = match old {
            Some(old) if old.config == config => old,
            // The catalog fills in the defaults, and accepts a second stream of that name only if the two are then equal.
            Some(_) => store(self.office, survey::administrators(), config, Action::Create).await?,
            None => self.new_stream(what, user, config).await?,
        };
        *if is_new { &mut self.report.changed.streams } else { &mut self.report.unchanged } += 1;
        Ok(stream)
    }

    /// A stream cannot be made sealed, so such a one is sealed in a second step.
    async fn new_stream(
        &mut self,
        what: &str,
        user: Option<Arc<str>>,
        config: StreamConfig,
    ) -> Result<Arc<Stream>, ApiError> {
        let user = self.maker(what, user).await?;
        let open = StreamConfig { sealed: false, ..config.clone() };
        let stream = store(self.office, user.clone(), open, Action::Create).await?;
        if config.sealed { store(self.office, user, config, Action::Update).await } else { Ok(stream) }
    }

    async fn consumers(&mut self, stream: Arc<Stream>, entries: Vec<ConsumerEntry>) -> Result<(), ApiError> {
        let there = survey::one(self.office, stream.clone()).await?.consumers;
        let other_copies = self.office.look(|it| it.catalog().configured().other_copies).await?;
        for ConsumerEntry { user, mut config } in entries {
            let what =
                format!("{} of {}", named("consumer", &config.durable_name), named("stream", &stream.config.name));
            if config.durable_name.is_empty() {
                self.skip(what, "only a durable consumer can be imported; give it a durable_name");
                continue;
            }
            if config.name.is_empty() {
                config.name = config.durable_name.clone();
            }
            if let Err(error) = config.complete(&stream.config, other_copies) {
                self.skip_or_stop(&what, CatalogError::Stream(error).into())?;
                continue;
            }
            match there.iter().find(|it| it.consumer.config.name == config.name) {
                Some(old) if old.consumer.config == config => self.report.unchanged += 1,
                Some(_) => self.skip(what, super::differs("its settings differ")),
                None => {
                    let (user, request) =
                        (self.maker(&what, user).await?, StreamRequest::SetConsumer(Box::new(config), Action::Create));
                    match survey::ask_as(self.office, &stream, user, request).await {
                        Ok(_) => self.report.changed.consumers += 1,
                        Err(error) => self.skip_or_stop(&what, error)?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Finds the user in whose name, and with whose rights, something is made.
    async fn maker(&mut self, what: &str, name: Option<Arc<str>>) -> Result<Arc<User>, ApiError> {
        let Some(name) = name else { return Ok(survey::administrators()) };
        let missing = format!("there is no {}, so {what} is the administrators'", named("user", &name));
        let user = self.office.look(move |it| it.catalog().users().holder(&name).cloned()).await?;
        self.report.notices.extend(user.is_none().then_some(missing));
        Ok(user.unwrap_or_else(survey::administrators))
    }

    /// Lists a refused definition. A full disk or a stop would refuse all the others too, and so ends the import.
    fn skip_or_stop(&mut self, what: &str, error: ApiError) -> Result<(), ApiError> {
        if matches!(error.status(), StatusCode::INSUFFICIENT_STORAGE | StatusCode::SERVICE_UNAVAILABLE) {
            return Err(error.within(PART_WAY));
        }
        self.skip(what, error);
        Ok(())
    }
}
