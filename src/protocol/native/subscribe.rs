//! Acts on SUBSCRIBE, and on the frames that manage durables and last values. The subscriptions themselves are kept by
//! `connections`.

use super::refusal::refuse;
use crate::address::{ChannelSet, Filter, Pattern};
use crate::catalog::{CatalogError, DurableName, Request, Tally};
use crate::connections::{Prefetch, SubscribeError, SubscribeOptions, Wait};
use crate::message::Identity;
use crate::protocol::conversation::Call;
use crate::wire::native::{BrokerFrame, DurableReport, ErrorCode, FilterKind, Refusal, Subscribe};

type Refused = (ErrorCode, String);

pub fn subscribe(call: &mut Call<'_>, identity: Option<Identity>, request: &Subscribe<'_>) -> Result<(), Wait> {
    let label = request.id.to_le_bytes();
    let refused = |call: &mut Call<'_>, (code, text): Refused| {
        refuse(call, Refusal::Subscribe { id: request.id }, code, text);
        Ok(())
    };
    let mut options = match read_filter(request) {
        Ok(filter) => SubscribeOptions {
            group: request.group,
            prefetch: Prefetch { limit: request.prefetch, ..Prefetch::default() },
            last_values: request.last_values,
            is_single_active: request.single_active,
            asks_for_queue: request.take_queue,
            is_tail: request.tail,
            identity,
            ..SubscribeOptions::new(filter)
        },
        Err(why) => return refused(call, why),
    };
    call.broker.admit_subscription(&options.filter)?;
    // A durable must not be made for a subscription that is then refused.
    if let Err(error) = call.broker.check_subscription(&label, &options, request.durable.is_some()) {
        call.broker.take_response()?;
        return refused(call, explain_subscribe(&error));
    }
    if let (Some(name), Filter::Subjects(pattern)) = (request.durable, &options.filter) {
        let name = DurableName::new(&call.broker.user().name, name);
        match call.broker.ask_about_durables(|| Request::Open(name.clone(), pattern.clone()))? {
            Ok(durables) => options.durable = durables.first().map(|(durable, _)| durable.id),
            Err(error) => return refused(call, explain(&error)),
        }
    }
    call.broker.subscribe(&label, options).or_else(|error| refused(call, explain_subscribe(&error)))
}

/// Acts on FORGET, which names a filter as SUBSCRIBE does, with its token for an ID. `is_forgetting` remembers across a
/// [`Wait`] that the deletion has been sent.
pub fn forget(call: &mut Call<'_>, request: &Subscribe<'_>, is_forgetting: &mut bool) -> Result<(), Wait> {
    // The first pass waits here for the values that the connection has published, and the second for their deletion.
    call.broker.flush()?;
    let check = |filter| match call.broker.check_forget(&filter) {
        Ok(()) => Ok(filter),
        Err(forbidden) => Err((ErrorCode::FORBIDDEN, forbidden.to_string())),
    };
    let subject = Pattern::of_subject(request.filter, request.kind == FilterKind::ExactPattern);
    let subject = subject.filter(|_| request.kind != FilterKind::ChannelSet);
    match subject.map_or_else(|| read_filter(request), |pattern| Ok(pattern.into())).and_then(check) {
        Ok(filter) if !*is_forgetting => {
            call.broker.forget_last_values(filter);
            *is_forgetting = true;
            return forget(call, request, is_forgetting);
        }
        Ok(_) => call.reply(|out| BrokerFrame::Done { token: request.id }.encode(out)),
        Err((code, text)) => refuse(call, Refusal::Request { token: request.id }, code, text),
    }
    *is_forgetting = false;
    Ok(())
}

/// Lists the durables, or with a name deletes that one.
pub fn manage_durables(call: &mut Call<'_>, token: u32, name: Option<&str>) -> Result<(), Wait> {
    let user = call.broker.user().name.clone();
    let request = || name.map_or(Request::List((*user).into()), |name| Request::Delete(DurableName::new(&user, name)));
    match call.broker.ask_about_durables(request)? {
        Ok(durables) => call.reply(|out| {
            for (durable, tally) in durables.into_iter().filter(|_| name.is_none()) {
                let Tally { waiting, waiting_bytes, unsettled } = tally;
                let (name, pattern) = (&durable.name.name, durable.pattern.as_str());
                BrokerFrame::Durable(DurableReport { name, pattern, waiting, waiting_bytes, unsettled }).encode(out);
            }
            BrokerFrame::Done { token }.encode(out);
        }),
        Err(error) => refuse(call, Refusal::Request { token }, explain(&error).0, error),
    }
    Ok(())
}

fn read_filter(request: &Subscribe<'_>) -> Result<Filter, Refused> {
    fn checked(filter: Result<impl Into<Filter>, impl ToString>) -> Result<Filter, Refused> {
        filter.map(Into::into).map_err(|error| (ErrorCode::BAD_ADDRESS, error.to_string()))
    }
    if let Some(tag) = request.unknown_field {
        return Err((ErrorCode::UNSUPPORTED, format!("SUBSCRIBE field {tag} is not known; upgrade the broker")));
    }
    match request.kind {
        FilterKind::Pattern => checked(Pattern::new(request.filter)),
        FilterKind::ExactPattern => checked(Pattern::exact(request.filter)),
        FilterKind::ChannelSet => checked(String::from_utf8_lossy(request.filter).parse::<ChannelSet>()),
    }
}

fn explain_subscribe(error: &SubscribeError) -> Refused {
    let code = match error {
        SubscribeError::TooMany(_) => ErrorCode::LIMIT,
        SubscribeError::Forbidden(_) => ErrorCode::FORBIDDEN,
        SubscribeError::Deleted => ErrorCode::NOT_FOUND,
        _ => ErrorCode::BAD_SUBSCRIPTION,
    };
    (code, error.to_string())
}

fn explain(error: &CatalogError) -> Refused {
    let code = match error {
        CatalogError::NotFound(_) => ErrorCode::NOT_FOUND,
        CatalogError::TooMany(_) => ErrorCode::LIMIT,
        CatalogError::Revoked => ErrorCode::FORBIDDEN,
        CatalogError::DiskFull => ErrorCode::DISK_FULL,
        _ => ErrorCode::BAD_SUBSCRIPTION,
    };
    (code, error.to_string())
}
