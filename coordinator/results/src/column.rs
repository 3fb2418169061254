//! The few column types that every Parquet reader agrees on: signed integers, plain strings,
//! booleans, lists and maps.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::builder::{Int64Builder, ListBuilder, MapBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{
    Array, ArrayRef, BooleanArray, DictionaryArray, Int64Array, StringArray, UInt32Array,
};

/// Names repeat on millions of rows, so rows share them.
pub type Text = Arc<str>;

pub(crate) fn repeated(text: &str, rows: usize) -> ArrayRef {
    let (keys, values) = (UInt32Array::from_value(0, rows), StringArray::from(vec![text]));
    Arc::new(DictionaryArray::new(keys, Arc::new(values)))
}

pub trait Column: Sized + 'static {
    const NULLABLE: bool = false;

    fn build<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef;

    /// `None` if the array is of another type.
    fn read(array: &dyn Array, row: usize) -> Option<Self>;
}

macro_rules! scalar {
    ($type:ty, $array:ty, $borrow:expr) => {
        impl Column for $type {
            fn build<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
                Arc::new(values.map(|value| Some($borrow(value))).collect::<$array>())
            }

            fn read(array: &dyn Array, row: usize) -> Option<Self> {
                Some(array.as_any().downcast_ref::<$array>()?.value(row).into())
            }
        }

        impl Column for Option<$type> {
            const NULLABLE: bool = true;

            fn build<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
                Arc::new(values.map(|value| value.as_ref().map($borrow)).collect::<$array>())
            }

            fn read(array: &dyn Array, row: usize) -> Option<Self> {
                if array.is_null(row) { Some(None) } else { <$type>::read(array, row).map(Some) }
            }
        }
    };
}

scalar!(i64, Int64Array, i64::clone);
scalar!(bool, BooleanArray, bool::clone);
scalar!(Text, StringArray, <Text as AsRef<str>>::as_ref);

impl Column for Vec<i64> {
    fn build<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
        let mut lists = ListBuilder::new(Int64Builder::new());
        values.for_each(|list| lists.append_value(list.iter().copied().map(Some)));
        Arc::new(lists.finish())
    }

    fn read(array: &dyn Array, row: usize) -> Option<Self> {
        let list = array.as_list_opt::<i32>()?.value(row);
        Some(list.as_primitive_opt::<Int64Type>()?.values().to_vec())
    }
}

fn texts(array: &dyn Array) -> Option<Vec<Text>> {
    (0..array.len()).map(|row| Text::read(array, row)).collect()
}

impl Column for Vec<Text> {
    fn build<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
        let mut lists = ListBuilder::new(StringBuilder::new());
        values.for_each(|list| lists.append_value(list.iter().map(Some)));
        Arc::new(lists.finish())
    }

    fn read(array: &dyn Array, row: usize) -> Option<Self> {
        texts(&array.as_list_opt::<i32>()?.value(row))
    }
}

impl Column for BTreeMap<String, String> {
    fn build<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
        let mut maps = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
        for map in values {
            maps.keys().extend(map.keys().map(Some));
            maps.values().extend(map.values().map(Some));
            maps.append(true).expect("a map has as many keys as values");
        }
        Arc::new(maps.finish())
    }

    fn read(array: &dyn Array, row: usize) -> Option<Self> {
        let entries = array.as_map_opt()?.value(row);
        let pairs = texts(entries.column(0))?.into_iter().zip(texts(entries.column(1))?);
        Some(pairs.map(|(key, value)| (key.to_string(), value.to_string())).collect())
    }
}
