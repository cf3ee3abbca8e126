use super::*;
use crate::plugin::{AnyValue, Diagnostics, Dynamic, List, Number, Typed, Value};

model! {
    pub struct Server {
        name: Value<String> = required(""),
        listener: List<Listener> = Listener::schema().any_number(""),
        outputs: Outputs = Outputs::schema(),
    }
}

model! {
    pub struct Listener {
        port: Value<Number> = optional(""),
    }
}

model! {
    pub struct Outputs {
        id: Value<String> = computed(""),
    }
}

fn with_ports<const N: usize>(ports: [Value<Number>; N]) -> Server {
    Server { listener: ports.into_iter().map(|port| Listener { port }).collect(), ..Server::default() }
}

#[test]
fn the_attributes_of_a_group_belong_to_the_outer_block() {
    let schema = Server::schema().top_level("");
    assert_eq!(Vec::from_iter(schema.attributes.into_keys()), ["id", "name"]);
    assert_eq!(Vec::from_iter(schema.blocks.into_keys()), ["listener"]);
    assert_eq!(path_of::<Server, _>(|server| server.outputs().id()).to_string(), "id");
}

#[test]
fn null_and_unknown_values_survive_the_protocol() {
    let server = with_ports([Value::Null, Value::Unknown, 80.into(), Number::Other("1.5".into()).into()]);
    assert!(server.has_unknown());
    assert!(Server::from_dynamic(server.clone().into_dynamic()).unwrap() == server);
}

#[test]
fn an_error_lands_on_its_attribute_and_an_unknown_value_is_skipped() {
    let (mut diags, server) = (Diagnostics::default(), with_ports([Value::Unknown, 70_000.into()]));
    read_config(&mut diags, &server, |server| {
        server.listener().items().iter().filter_map(|listener| listener.port().port_number()).count()
    });
    assert_eq!(Vec::from_iter(diags.errors.iter().map(|error| error.path.to_string())), ["listener[1].port"]);
}

#[test]
fn a_value_of_the_wrong_type_is_an_error_that_names_its_attribute() {
    let stored = Dynamic::Map([("listener".into(), Dynamic::String("a secret".into()))].into());
    assert_eq!(Server::from_dynamic(stored).err().unwrap().to_string(), "listener: The value is not a list.");
}

#[test]
fn zero_values_become_null_in_arguments_but_not_in_outputs() {
    let stored = Server { name: "".into(), outputs: Outputs { id: "".into() }, ..with_ports([0.into()]) };
    let expected = Server { outputs: stored.outputs.clone(), ..with_ports([Value::Null]) };
    assert!(without_go_zero_values(stored, &Server::schema().top_level("")) == expected);
}
