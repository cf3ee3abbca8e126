//! Just enough DER to move whole elements between structures.

const SEQUENCE: u8 = 0x30;
pub const BIT_STRING: u8 = 0x03;

/// The first element's content, and what follows the element.
fn split(der: &[u8]) -> Option<(&[u8], &[u8])> {
    let (first, rest) = (*der.get(1)?, der.get(2..)?);
    if first < 0x80 {
        return rest.split_at_checked(first.into());
    }
    let (digits, rest) = rest.split_at_checked((first & 0x7f).into()).filter(|(digits, _)| digits.len() <= 4)?;
    rest.split_at_checked(digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit)))
}

pub fn content(der: &[u8]) -> Option<&[u8]> {
    Some(split(der)?.0)
}

/// The elements of a sequence, each with its header.
pub fn children(der: &[u8]) -> Option<Vec<&[u8]>> {
    let mut rest = content(der)?;
    let mut children = Vec::new();
    while !rest.is_empty() {
        let (_, after) = split(rest)?;
        children.push(&rest[..rest.len() - after.len()]);
        rest = after;
    }
    Some(children)
}

pub fn element(tag: u8, content: &[u8]) -> Vec<u8> {
    let digits: Vec<u8> = content.len().to_be_bytes().into_iter().skip_while(|digit| *digit == 0).collect();
    match content.len() {
        short @ 0..0x80 => [&[tag, short as u8], content].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8], &digits[..], content].concat(),
    }
}

pub fn sequence(children: &[&[u8]]) -> Vec<u8> {
    element(SEQUENCE, &children.concat())
}
