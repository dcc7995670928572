//! Modules for `#[serde(with = "...")]` that put the named fields of an enum's variant on the wire
//! as an array, in the order of their declaration.
//!
//! Serde hands `serialize` each field as an argument, and expects them from `deserialize` as a
//! tuple.

macro_rules! array_module {
    ($module:ident: $($field:ident $Type:ident),*) => {
        pub mod $module {
            use serde::{Deserialize, Deserializer, Serialize, Serializer};

            pub fn serialize<$($Type: Serialize,)* Out: Serializer>(
                $($field: &$Type,)*
                out: Out,
            ) -> Result<Out::Ok, Out::Error> {
                ($($field,)*).serialize(out)
            }

            pub fn deserialize<'de, $($Type: Deserialize<'de>,)* In: Deserializer<'de>>(
                input: In,
            ) -> Result<($($Type,)*), In::Error> {
                Deserialize::deserialize(input)
            }
        }
    };
}

array_module!(of_two: first A, second B);
array_module!(of_four: first A, second B, third C, fourth D);
array_module!(of_five: first A, second B, third C, fourth D, fifth E);
