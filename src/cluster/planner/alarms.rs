//! Clears an alarm whose cause is gone. etcd keeps alarms in its database, so a restore brings them along.

use super::situation::{Situation, only};
use super::{Decision, Step};
use crate::etcd::Alarm;

impl Situation<'_> {
    pub fn clear_alarms(&self) -> Option<Decision> {
        let observation = self.observation;
        let has_room = observation.statuses.values().all(|status| self.fits_quota(status.db_size));
        let causes_gone = [(Alarm::NoSpace, has_room), (Alarm::Corrupt, observation.all_voters_agree())];
        let (alarm, _) = causes_gone.into_iter().find(|(alarm, is_gone)| *is_gone && observation.has_alarm(*alarm))?;
        only(Step::Disarm(alarm))
    }

    /// Some room must be left, or the alarm would be back with the next write.
    pub fn fits_quota(&self, bytes: i64) -> bool {
        // Members of other resources may not have their new quota yet. The last to get it clears the alarm.
        let running = self.observation.observed_members.iter().filter_map(|member| member.process()?.quota);
        self.desired
            .quota
            .into_iter()
            .chain(running)
            .min()
            .is_some_and(|quota| bytes + (quota / 2).min(2 << 20) <= quota)
    }
}
