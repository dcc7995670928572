//! `rstack --stack-usage`.
