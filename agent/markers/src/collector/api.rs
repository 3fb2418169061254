//! The functions of `ittnotify.h` that fleetprof implements. Any pointer may be null.

use core::ffi::{c_char, c_int};
use core::ptr::null_mut;

use super::handles::{Domain, Handle, intern, name_of, text_at};
use super::host::Host;
use crate::{Call, Kind, Name, State};

const SCOPE_HOST: c_int = 1;
const TIMESTAMP_NONE: u64 = u64::MAX;

/// `__itt_id`
#[repr(C)]
struct Id([u64; 3]);

type InDomain<'a> = Option<&'a Domain>;
type Named<'a> = Option<&'a Handle>;

/// By its name without `__itt_`.
pub fn function(name: &[u8]) -> Option<*const ()> {
    Some(match name {
        b"pause" => pause as _,
        b"resume" => resume as _,
        b"pause_scoped" => pause_scoped as _,
        b"resume_scoped" => resume_scoped as _,
        b"detach" => detach as _,
        b"domain_create" | b"frame_create" => domain_create as _,
        b"string_handle_create" => string_handle_create as _,
        b"thread_set_name" => thread_set_name as _,
        b"thr_name_set" => thr_name_set as _,
        b"get_timestamp" => get_timestamp as _,
        b"frame_begin_v3" => frame_begin_v3 as _,
        b"frame_end_v3" => frame_end_v3 as _,
        b"frame_submit_v3" => frame_submit_v3 as _,
        b"frame_begin" => frame_begin as _,
        b"frame_end" => frame_end as _,
        b"task_begin" => task_begin as _,
        b"task_begin_fn" => task_begin_fn as _,
        b"task_end" => task_end as _,
        b"task_begin_overlapped" => task_begin_overlapped as _,
        b"task_end_overlapped" => task_end_overlapped as _,
        b"region_begin" => region_begin as _,
        b"region_end" => region_end as _,
        b"marker" => marker as _,
        b"event_create" => event_create as _,
        b"event_start" => event_start as _,
        b"event_end" => event_end as _,
        _ => return None,
    })
}

#[inline]
fn write(kind: Kind, domain: InDomain, arguments: impl FnOnce() -> [u64; 2]) {
    if let Some(host) = Host::watched() {
        let name = domain.map_or(Name::NONE, |domain| domain.handle.name());
        host.write(Call { kind, name, arguments: arguments() });
    }
}

#[inline]
fn word(name: Named) -> u64 {
    name.map_or(Name::NONE, Handle::name).0.into()
}

fn hash(id: Option<&Id>) -> u64 {
    let mix =
        |hash: u64, part: &u64| (hash ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes();
    id.map_or(0, |id| id.0.iter().fold(0, mix))
}

/// # Safety
/// `text` must be null, or else have `length` bytes or an earlier terminator.
unsafe fn counted_name(text: *const c_char, length: c_int) -> Name {
    // SAFETY: the caller's promise.
    name_of((!text.is_null()).then(|| unsafe {
        let length = (0..length as usize).take_while(|at| *text.add(*at) != 0).count();
        core::slice::from_raw_parts(text.cast(), length)
    }))
}

#[inline(always)]
fn switch(state: State) {
    if let Some(host) = Host::get() {
        host.switch(state);
    }
}

extern "C" fn pause() {
    switch(State::Paused);
}

extern "C" fn resume() {
    switch(State::Resumed);
}

extern "C" fn detach() {
    switch(State::Detached);
}

extern "C" fn pause_scoped(scope: c_int) {
    if scope & SCOPE_HOST != 0 {
        pause();
    }
}

extern "C" fn resume_scoped(scope: c_int) {
    if scope & SCOPE_HOST != 0 {
        resume();
    }
}

unsafe extern "C" fn domain_create(name: *const c_char) -> *mut Domain {
    // SAFETY: the API takes a terminated string.
    unsafe { text_at(name) }.and_then(intern).unwrap_or(null_mut())
}

unsafe extern "C" fn string_handle_create(name: *const c_char) -> *mut Handle {
    // SAFETY: as above, and a domain is never freed.
    unsafe { text_at(name).and_then(intern).map_or(null_mut(), |it| &raw mut (*it).handle) }
}

unsafe extern "C" fn thread_set_name(name: *const c_char) {
    // SAFETY: the API takes a terminated string.
    Host::get().inspect(|host| host.name_thread(name_of(unsafe { text_at(name) })));
}

unsafe extern "C" fn thr_name_set(name: *const c_char, length: c_int) -> c_int {
    // SAFETY: the API takes a string of that length.
    Host::get().inspect(|host| host.name_thread(unsafe { counted_name(name, length) }));
    0
}

extern "C" fn get_timestamp() -> u64 {
    Host::get().map_or(0, Host::now)
}

extern "C" fn frame_begin_v3(domain: InDomain, id: Option<&Id>) {
    write(Kind::FrameBegin, domain, || [hash(id), 0]);
}

extern "C" fn frame_end_v3(domain: InDomain, id: Option<&Id>) {
    write(Kind::FrameEnd, domain, || [hash(id), 0]);
}

extern "C" fn frame_submit_v3(domain: InDomain, _: Option<&Id>, begin: u64, end: u64) {
    let end = || if end == TIMESTAMP_NONE { get_timestamp() } else { end };
    write(Kind::FrameSubmit, domain, || [begin, end()]);
}

extern "C" fn frame_begin(frame: InDomain) {
    frame_begin_v3(frame, None);
}

extern "C" fn frame_end(frame: InDomain) {
    frame_end_v3(frame, None);
}

extern "C" fn task_begin(domain: InDomain, _: Id, _parent: Id, name: Named) {
    write(Kind::TaskBegin, domain, || [word(name), 0]);
}

extern "C" fn task_begin_fn(domain: InDomain, id: Id, parent: Id, _function: usize) {
    task_begin(domain, id, parent, None);
}

extern "C" fn task_end(domain: InDomain) {
    write(Kind::TaskEnd, domain, || [0; 2]);
}

extern "C" fn task_begin_overlapped(domain: InDomain, id: Id, _parent: Id, name: Named) {
    write(Kind::OverlappedBegin, domain, || [hash(Some(&id)), word(name)]);
}

extern "C" fn task_end_overlapped(domain: InDomain, id: Id) {
    write(Kind::OverlappedEnd, domain, || [hash(Some(&id)), 0]);
}

extern "C" fn region_begin(domain: InDomain, id: Id, _parent: Id, name: Named) {
    write(Kind::RegionBegin, domain, || [hash(Some(&id)), word(name)]);
}

extern "C" fn region_end(domain: InDomain, id: Id) {
    write(Kind::RegionEnd, domain, || [hash(Some(&id)), 0]);
}

extern "C" fn marker(domain: InDomain, _: Id, name: Named, _scope: c_int) {
    write(Kind::Marker, domain, || [word(name), 0]);
}

unsafe extern "C" fn event_create(name: *const c_char, length: c_int) -> c_int {
    // SAFETY: the API takes a string of that length.
    unsafe { counted_name(name, length) }.0 as c_int
}

extern "C" fn event_start(event: c_int) -> c_int {
    Host::watched().inspect(|host| host.write(Call::new(Kind::EventStart, Name(event as u32))));
    0
}

extern "C" fn event_end(event: c_int) -> c_int {
    Host::watched().inspect(|host| host.write(Call::new(Kind::EventEnd, Name(event as u32))));
    0
}
