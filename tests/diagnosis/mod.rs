//! Tests of the diagnosis: the comparison on generated incidents, and the whole feature on real brokers.

mod accuracy;
mod brokers;
mod findings;
mod generator;
mod sample;
