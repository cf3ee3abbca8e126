use super::Record;
use crate::runtime::File;
use serde_json::Value;

#[test]
fn a_damaged_record_is_read_whole_from_its_copy() {
    let stored = include_str!("../../../tests/fixtures/format-1/record.json");
    let files = [("record.copy.json".into(), File::private(stored)), ("record.json".into(), File::private("{"))];
    let record = Record::read(&files.into()).unwrap().unwrap();
    assert_eq!(serde_json::to_value(record).unwrap(), serde_json::from_str::<Value>(stored).unwrap());
}

#[test]
fn a_record_in_a_newer_format_is_refused() {
    assert!(Record::read(&[("record.json".into(), File::private("{\"format\": 3}"))].into()).is_err());
}
