//! The safety rules by name, so that the simulation can take each one out and show that it is missed.

macro_rules! rules {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Rule {
            $($(#[$doc])* $name,)*
        }

        #[cfg(test)]
        impl Rule {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

rules! {
    /// A voter is stopped only if the others make a quorum.
    QuorumWithoutTheStopped,
    /// A voter is removed only if the rest make a quorum of the smaller cluster.
    QuorumWithoutTheRemoved,
    /// A voter is removed only if another has the data on disk.
    CopiesOutliveTheRemoved,
    /// The leader hands over before it is stopped or removed.
    HandOverLeadership,
    /// A learner is promoted only once it has caught up.
    CatchUpBeforePromotion,
    /// A voter that has lost its data joins anew.
    NeverStartWithoutData,
    /// Data that cannot be read is not taken for missing.
    UnknownIsNotAbsent,
    /// A member whose disk is not mounted is not given up.
    MissingDiskIsNotLostData,
    /// A create does not start empty because it looks for the WAL in another place.
    MovedWalIsNotLostData,
    /// A create does not start empty beside a database whose separate WAL is missing, or the other way round.
    HalfOfTheDataIsNotPassedOver,
    /// No data is purged while its member is still wanted.
    RepairNeverPurges,
    /// No damaged data is purged.
    DamagedDataIsSetAside,
    /// No data is purged that a member found in its `data_dir`.
    OtherDataIsNeverPurged,
    /// Without a record, the marker beside the data says which copy is current.
    MarkerNamesCurrentData,
    /// A newer record in the state outranks older ones on the hosts.
    NewestRecordWins,
    /// A create leaves alone a cluster that clients have used.
    LiveClusterIsNotTakenOver,
    /// A create does not repeat a restore while later writes may exist.
    RestoreRunsOnce,
    /// A restore begins only if it can stop every member.
    RestoreStopsEveryMember,
    /// A cluster that has a quorum is not rebuilt from one member.
    RebuildNeedsLostQuorum,
    /// Members that reject the provider's login do not count as a lost quorum.
    LockoutIsNotLostQuorum,
    /// etcd goes up one minor version at a time, and down only by its downgrade protocol.
    VersionsMoveOneStepUp,
    /// A member gets a peer certificate only once all others admit it.
    AdmitBeforeShowing,
    /// A member trusts every CA that a certificate in use needs.
    TrustWhatIsInUse,
    /// A certificate is written only if it is valid by every host's clock.
    HostClocksAreChecked,
    /// New certificates are tried in handshakes before and after they are written.
    NewCertificatesAreProved,
    /// A certificate or key file is never left half written.
    CertificatesAreWrittenWhole,
    /// Running members that need new containers for their certificates get them one at a time.
    RecreateOneAtATime,
    /// A new CA leaves a certificate with which the previous state can still log in.
    FallbackCertificateIsLeft,
    /// A member resource owns a member by its ID, and not by its name.
    ResourcesOwnById,
    /// A supervisor whose state is older than the last apply changes nothing.
    SupervisorYields,
    /// A lease that could not be renewed in time is lost.
    ExpiredLeaseIsLost,
    /// A run stops when it sees a newer run's fence.
    NewerFenceStopsTheRun,
    /// After Ctrl-C a run still starts the members that it has stopped.
    StoppedMembersOutlastCtrlC,
    /// The record names a new host before any container is made on it.
    NewHostsAreAnnounced,
    /// The record names every runtime that may hold a container of a member.
    RecordNamesEveryRuntime,
    /// A member that does not run as root gets its files before it starts.
    FilesFollowTheirUser,
    /// A member whose data differs gives no snapshot, is not made the leader, and does not lead while a member joins.
    DivergedDataIsNotCopied,
    /// A member is replaced for its data only if a quorum has other data.
    OnlyAMajorityOutvotesData,
    /// While a member's data differs, another leaves only if a majority with the right data stays.
    RemovalKeepsTheMajority,
    /// Without a majority, no removal gives one to other data than the user has chosen.
    DistrustedDataGetsNoMajority,
    /// No data is purged that differed from that of other members.
    DivergedDataIsSetAside,
    /// A host is drained only if the members elsewhere make a quorum.
    DrainKeepsTheQuorum,
    /// No apply and no supervisor starts a drained member.
    DrainedMembersStayStopped,
    /// A member is defragmented only while every voter serves.
    DefragmentNeedsEveryVoter,
    /// No member starts on an older minor version before every member has converted its files.
    DowngradeWaitsForStorage,
    /// A downgrade that the configuration no longer asks for is cancelled.
    RevertCancelsTheDowngrade,
    /// No member starts on etcd 3.6 while the data holds anything of the v2 API.
    V2DataBlocksTheUpgrade,
    /// No member is restored onto the data of a newer minor version.
    SnapshotFitsTheVersion,
    /// An apply that leaves the keys out of the state succeeds only once a host has them.
    KeysReachAHost,
    /// The last key file that can be seen is not deleted with its member.
    LastKeyFileIsKept,
    /// Keys that move into the state stay on the hosts, sealed, since that state may never be saved.
    KeyFilesAreSealed,
    /// An apply whose state has the keys deletes key files only after all its other steps.
    KeyFilesAreDeletedLast,
    /// The hosts of a restore get the keys before the old hosts lose them.
    RestoreCopiesTheKeys,
    /// While no host of a restore can be reached, the old hosts keep the keys.
    RestoreWaitsForAHostWithKeys,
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
