//! `s3://BUCKET/PREFIX`.

use std::fmt;

use fleetprof_shared::names::RecordingId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
}

impl Destination {
    /// No message repeats the text, which may hold a key.
    pub fn parse(text: &str) -> Result<Self, String> {
        if Self::may_hold_secret(text) {
            return Err("write s3://BUCKET/PREFIX with no @ or ?, and give credentials in \
                        AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                .into());
        }
        let rest = text.strip_prefix("s3://").ok_or(
            "write s3://BUCKET/PREFIX; for a server other than Amazon's, also set AWS_ENDPOINT_URL",
        )?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let suits_bucket = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !bucket.chars().all(suits_bucket)
        {
            return Err(
                "write the bucket's name after s3://, in letters, digits, dots and hyphens; \
                        a server's address goes in AWS_ENDPOINT_URL"
                    .into(),
            );
        }
        let folders = Vec::from_iter(prefix.split_terminator('/'));
        let is_unfit =
            |name: &&str| ["", ".", ".."].contains(name) || name.contains(char::is_control);
        if folders.iter().any(is_unfit) {
            return Err(
                "write the prefix without //, . or .. and without control characters".into()
            );
        }
        let prefix = folders.iter().flat_map(|name| [name, "/"]).collect();
        Ok(Self { bucket: bucket.into(), prefix })
    }

    /// As in `s3://KEY:SECRET@BUCKET`, or a signed URL.
    pub fn may_hold_secret(text: &str) -> bool {
        text.contains(['@', '?'])
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// What the keys of a result's files begin with.
    pub fn prefix_of(&self, id: &RecordingId) -> String {
        format!("{}{id}/", self.prefix)
    }

    pub fn url_of(&self, id: &RecordingId) -> String {
        format!("{self}{id}")
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "s3://{}/{}", self.bucket, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_goes_under_the_prefix_however_that_ends() {
        let url = |text| Destination::parse(text).unwrap().url_of(&"r1".parse().unwrap());
        assert_eq!(["s3://b", "s3://b/"].map(url), ["s3://b/r1"; 2]);
        assert_eq!(["s3://b/x/y z", "s3://b/x/y z/"].map(url), ["s3://b/x/y z/r1"; 2]);
    }

    #[test]
    fn a_bad_url_gets_the_fix_that_suits_it() {
        for (text, fix) in [
            ("bucket/prefix", "write s3://BUCKET/PREFIX"),
            ("https://host/bucket", "AWS_ENDPOINT_URL"),
            ("s3://host:9000/bucket", "AWS_ENDPOINT_URL"),
            ("s3://", "the bucket's name"),
            ("s3://../x", "the bucket's name"),
            ("s3://b/x//y", "without //"),
            ("s3://b/../y", "without //"),
            ("s3://key:hunter2@b", "AWS_SECRET_ACCESS_KEY"),
        ] {
            assert!(Destination::parse(text).unwrap_err().contains(fix), "{text}");
        }
    }
}
