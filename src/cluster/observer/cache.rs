//! Keeps each member's last inspection, since reading a host's files costs far more than the rest of an inventory.

use crate::cluster::config::MemberKey;
use crate::cluster::planner::inspection::{DataCheck, FileAccess, Inspection};
use crate::runtime::{File, InspectedContainer};
use crate::support::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;

#[derive(Default)]
pub struct InspectionCache(Mutex<BTreeMap<MemberKey, Cached>>);

#[derive(Clone)]
pub(super) struct Cached {
    pub inspection: Inspection,
    /// Another run may have been at work since, under the fence that was read. Only the record then shows a change.
    pub must_check_record: bool,
}

impl InspectionCache {
    pub(super) fn copy(&self) -> Self {
        Self(lock(&self.0).clone().into())
    }

    pub(super) fn get(&self, key: &MemberKey) -> Option<Cached> {
        lock(&self.0).get(key).cloned()
    }

    pub(super) fn insert(&self, inspection: Inspection) {
        lock(&self.0).insert(inspection.entry.key.clone(), Cached { inspection, must_check_record: false });
    }

    pub(super) fn note_data(&self, key: &MemberKey, data: Option<DataCheck>) {
        if let Some(cached) = lock(&self.0).get_mut(key) {
            cached.inspection.data = data;
        }
    }

    /// The next inventory reads this member's files again, and those of any other with its name.
    pub fn forget(&self, key: &MemberKey) {
        lock(&self.0).retain(|other, _| other.name != key.name);
    }

    pub fn forget_all(&self) {
        lock(&self.0).clear();
    }

    /// The next inventory checks every data directory again.
    pub fn forget_data(&self) {
        lock(&self.0).values_mut().for_each(|cached| cached.inspection.data = None);
    }

    /// The next inventory checks that nobody has written the record since.
    pub fn check_records_again(&self) {
        lock(&self.0).values_mut().for_each(|cached| cached.must_check_record = true);
    }

    /// Spares reading back what this run has just written, by path on the host.
    pub fn note_written(&self, key: &MemberKey, written: BTreeMap<String, File>) {
        if let Some(Cached { inspection, .. }) = lock(&self.0).get_mut(key) {
            inspection.files = inspection.files.after_writing(&inspection.entry, written);
        }
    }

    /// The same for a container that this run has just started. `before` is the inspection that the step was based on.
    pub fn note_started(&self, before: &Inspection, container: InspectedContainer, written: BTreeMap<String, File>) {
        if container.is_running() && before.file_access == FileAccess::Read {
            let files = before.files.after_writing(&before.entry, written);
            self.insert(Inspection { container: Some(container), files, ..Inspection::empty(&before.entry) });
        }
    }
}
