//! Stories of keys that are kept on the hosts, and of `ca_generation`.

use super::*;

fn on_hosts(config: Config) -> Config {
    Config { has_keys_on_hosts: true, ..config }
}

fn with_auth(config: Config) -> Config {
    Config { auth_enabled: Some(true), ..config }
}

fn rotated(config: Config) -> Config {
    Config { ca_generation: 1, ..config }
}

pub fn stories() -> Vec<Written> {
    let (kept, one) = (|| with_auth(on_hosts(three())), || with_auth(on_hosts(on(&[1]))));
    let mixed = || with_resources(&[2, 3], on(&[1]));
    let supplied = |ca, config| Config { ca: Some(ca), ..with_auth(on_hosts(config)) };
    let killed_after = |step, config| Event::Run(command(config).with(Step(step), Kill));
    let killed = |config| killed_after("write the certificates of m2", config);
    let failing = Config { flags: Flags::Crashing, ..three() };
    let moved = || restoring(with_auth(on_hosts(on(&[4]))));
    let new_host_is_away = [
        Event::TakeSnapshot,
        killed_after("stop every member", moved()),
        fault(SshDown, 4),
        apply(moved()),
        fault(Recovered, 4),
        apply(moved()),
    ];
    let from_old_state = Event::Run(Command { state: WhichState::Previous, ..command(on(&[1])) });
    let renewed = [Event::PassDays(340), Event::Supervise { commands_ago: 0 }, Event::PassDays(40)];
    let only_the_resource_has_them = [fault(KeyFileDeleted, 1), apply(on_hosts(on(&[1])))];
    vec![
        story("create-with-keys-on-hosts", one(), []),
        story("keys-move-to-the-hosts", with_auth(three()), [apply(kept())]),
        story("keys-reach-no-host", mixed(), [apply(mixed()), fault(SshDown, 1), apply(on_hosts(mixed()))])
            .needs(KeysReachAHost, "the CA's key is nowhere"),
        story("keys-move-to-the-state", kept(), [apply(with_auth(three())), Event::DropLastState, apply(kept())])
            .needs(KeyFilesAreSealed, "the CA's key is nowhere"),
        story("keys-of-member-resources-move", on_hosts(mixed()), [apply(mixed())]),
        story("move-of-keys-is-reverted", three(), [apply(on_hosts(three())), Event::DropLastState, apply(three())]),
        story("old-state-leaves-the-key-of-a-new-ca", on(&[1]), [apply(rotated(on_hosts(on(&[1])))), from_old_state])
            .needs(KeyFilesAreDeletedLast, "the key of the CA in use is nowhere"),
        story("only-host-with-keys-is-replaced", one(), [apply(with_auth(on_hosts(on(&[2]))))]),
        story("one-key-file-is-enough", kept(), [fault(KeyFileDeleted, 1), fault(Reinstalled, 2), apply(kept())]),
        story("last-key-file-stays", on_hosts(with_resources(&[2], on(&[1]))), only_the_resource_has_them)
            .needs(LastKeyFileIsKept, "the CA's key is nowhere"),
        story("restore-takes-the-keys-along", one(), [Event::TakeSnapshot, apply(moved())])
            .needs(RestoreCopiesTheKeys, "the CA's key is nowhere"),
        story("restore-waits-for-its-host-before-the-keys-go", one(), new_host_is_away)
            .needs(RestoreWaitsForAHostWithKeys, "the CA's key is nowhere"),
        story("restore-makes-a-new-ca", one(), [Event::TakeSnapshot, fault(PoweredOff, 1), apply(moved())]),
        story(
            "restore-goes-on-with-its-new-ca",
            one(),
            [Event::TakeSnapshot, fault(PoweredOff, 1), killed_after("start m4", moved()), apply(moved())],
        ),
        story("failed-move-leaves-no-key-in-the-state", kept(), [apply(with_auth(failing))]),
        story(
            "lost-keys-are-replaced",
            on_hosts(on(&[1])),
            [fault(KeyFileDeleted, 1), apply(on_hosts(on(&[1]))), apply(rotated(on_hosts(on(&[1]))))],
        ),
        story("ca-generation-in-the-state", with_auth(on(&[1])), [apply(rotated(with_auth(on(&[1]))))]),
        story("ca-generation-is-resumed", kept(), [killed(rotated(kept())), apply(rotated(kept()))]),
        story("ca-generation-is-reverted", one(), [apply(rotated(one())), Event::DropLastState, apply(one())]),
        story("write-only-ca-changes", supplied(0, on(&[1])), [apply(supplied(1, on(&[1])))]),
        story("supervisor-renews", with_auth(on_hosts(with_resources(&[3], on(&[1, 2])))), renewed),
    ]
}
