//! The safety rules by name, so that the simulation can take each one out and show that it notices.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    QuorumWithoutTheStopped,
    QuorumWithoutTheRemoved,
    CopiesOutliveTheRemoved,
    HandOverLeadership,
    CatchUpBeforePromotion,
    NeverStartWithoutData,
    AdmitBeforeShowing,
    TrustWhatIsInUse,
    RepairNeverPurges,
    DamagedDataIsSetAside,
    MissingDiskIsNotLostData,
    OtherDataIsNeverPurged,
    MarkerNamesCurrentData,
    NewestRecordWins,
    LiveClusterIsNotTakenOver,
    RestoreRunsOnce,
    RestoreStopsEveryMember,
    RebuildNeedsLostQuorum,
    VersionsMoveOneStepUp,
    HostClocksAreChecked,
    SupervisorYields,
    ExpiredLeaseIsLost,
    NewerFenceStopsTheRun,
    StoppedMembersOutlastCtrlC,
    NewCertificatesAreProved,
    NewHostsAreAnnounced,
}

#[cfg(not(test))]
impl Rule {
    pub fn holds(self) -> bool {
        true
    }
}

#[cfg(test)]
thread_local! {
    /// A simulation runs on one thread, and takes out one rule at most.
    pub static WAIVED: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
impl Rule {
    pub fn holds(self) -> bool {
        WAIVED.get() != Some(self)
    }
}
