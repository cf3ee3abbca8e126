//! The macros that make a struct, its schema and its reader from one declaration of each attribute.

/// Declares the model of a resource or a block.
///
/// ```ignore
/// model! {
///     pub struct Role {
///         name: Value<String> = required("The role's name."),
///         permission: List<Permission> = Permission::schema().any_number("What the role may do."),
///         outputs: Outputs = Outputs::schema(),
///     }
/// }
/// ```
///
/// This makes the struct, `Role::schema()`, and a method for each field on `ConfigReader<Role>`. A field whose type is
/// another model, like `outputs`, only groups attributes: Terraform sees them as the role's own. Parameters after the
/// struct's name, as in `struct Login(address_description: &str)`, become the parameters of `schema`.
macro_rules! model {
    (
        $(#[$meta:meta])*
        pub struct $name:ident $(($($parameter:ident: $parameter_type:ty),*))? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty = $declaration:expr,)*
        }
    ) => {
        $crate::resources::model::object! {
            $(#[$meta])*
            pub struct $name {
                $($(#[$field_meta])* $field: $type,)*
            }
        }

        impl $name {
            pub fn schema($($($parameter: $parameter_type),*)?) -> $crate::resources::model::Declaration<Self> {
                $crate::resources::model::Declaration::empty()$(.with::<$type>(stringify!($field), $declaration))*
            }
        }

        // Outputs get methods too, and nothing reads most of those from a configuration.
        // A method has its attribute's name, which may begin with `from_`.
        #[allow(dead_code, clippy::wrong_self_convention)]
        impl<'a> $crate::resources::model::ConfigReader<'a, $name> {
            $(pub fn $field(
                &self,
            ) -> $crate::resources::model::ConfigReader<'a, <$type as $crate::plugin::Field>::Content> {
                self.field(stringify!($field), |model| &model.$field)
            })*
        }
    };
}

/// Declares the struct for an attribute of an object type. Its fields have types, but no descriptions of their own.
macro_rules! object {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Default, PartialEq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        // A struct without fields uses neither the imports nor the parameters.
        #[allow(unused_imports, unused_variables)]
        impl $crate::plugin::Object for $name {
            fn unknown() -> Self {
                Self { $($field: $crate::plugin::Field::unknown_field(),)* }
            }

            fn attribute_types() -> Vec<(&'static str, $crate::plugin::schema::Type)> {
                use $crate::plugin::Field;
                let fields: Vec<Vec<_>> = vec![$(<$type>::field_types(stringify!($field))),*];
                fields.concat()
            }

            fn attributes(&self) -> Vec<(&'static str, &dyn $crate::plugin::AnyValue)> {
                use $crate::plugin::Field;
                let fields: Vec<Vec<_>> = vec![$(self.$field.field_values(stringify!($field))),*];
                fields.concat()
            }

            fn take_attributes(
                attributes: &mut std::collections::BTreeMap<String, $crate::plugin::Dynamic>,
            ) -> Result<Self, $crate::plugin::TypeError> {
                Ok(Self { $($field: $crate::plugin::Field::take_field(stringify!($field), attributes)?,)* })
            }

            fn put_attributes(self, attributes: &mut std::collections::BTreeMap<String, $crate::plugin::Dynamic>) {
                $($crate::plugin::Field::put_field(self.$field, stringify!($field), attributes);)*
            }
        }
    };
}

pub(crate) use {model, object};
