//! Lets kube watch a type of ours, which skips the fields that we do not read.

/// For a struct with a field `meta`.
macro_rules! resource {
    ($type:ty: $scope:ty, $group:literal, $kind:literal, $plural:literal) => {
        impl kube::Resource for $type {
            type DynamicType = ();
            type Scope = $scope;

            fn kind((): &()) -> std::borrow::Cow<'_, str> {
                $kind.into()
            }

            fn group((): &()) -> std::borrow::Cow<'_, str> {
                $group.into()
            }

            fn version((): &()) -> std::borrow::Cow<'_, str> {
                "v1".into()
            }

            fn plural((): &()) -> std::borrow::Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &kube::core::ObjectMeta {
                &self.meta
            }

            fn meta_mut(&mut self) -> &mut kube::core::ObjectMeta {
                &mut self.meta
            }
        }
    };
}
pub(super) use resource;
