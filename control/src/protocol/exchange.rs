//! The key exchange: Noise's `NNpsk0`, whose two messages go in the proposal and the welcome.

use snow::{Builder, HandshakeState};
use spinwire_dataplane::wire::Key;

use super::connection::Credentials;

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// A public key, and the tag of an empty payload.
const MESSAGE_LEN: usize = 48;

/// What the two ends have in common afterwards, and nobody else.
#[derive(Clone, Copy)]
pub struct Agreement {
    pub key: Key,
    /// The hash of the exchange, which is no secret.
    pub binding: [u8; 32],
}

/// The initiator's half.
pub struct Exchange(Box<HandshakeState>);

fn begin(credentials: &Credentials) -> Result<HandshakeState, snow::Error> {
    let purpose = [&b"spinwire exchange"[..], &credentials.key.connection.to_le_bytes()].concat();
    let psk = credentials.secret.tag(&purpose);
    let builder = Builder::new(PATTERN.parse()?).psk(0, &psk)?;
    if credentials.key.initiator { builder.build_initiator() } else { builder.build_responder() }
}

fn write(state: &mut HandshakeState) -> Result<Vec<u8>, snow::Error> {
    let mut message = vec![0; MESSAGE_LEN];
    state.write_message(&[], &mut message).map(|_| message)
}

fn agreement(state: &mut HandshakeState) -> Agreement {
    let (key, _) = state.dangerously_get_raw_split();
    Agreement {
        key: Key(*key.first_chunk().expect("Noise's keys are longer")),
        binding: state.get_handshake_hash().try_into().expect("a SHA-256"),
    }
}

fn explain(error: snow::Error) -> String {
    format!("the key exchange failed: {error}")
}

impl Exchange {
    /// Also gives the first message.
    pub fn start(credentials: &Credentials) -> Result<(Self, Vec<u8>), String> {
        let mut state = Box::new(begin(credentials).map_err(explain)?);
        write(&mut state).map(|message| (Self(state), message)).map_err(explain)
    }

    /// The responder's whole part. Also gives the second message.
    pub fn answer(credentials: &Credentials, first: &[u8]) -> Result<(Agreement, Vec<u8>), String> {
        let mut state = begin(credentials).map_err(explain)?;
        state.read_message(first, &mut []).map_err(explain)?;
        let second = write(&mut state).map_err(explain)?;
        Ok((agreement(&mut state), second))
    }

    pub fn finish(&mut self, second: &[u8]) -> Result<Agreement, String> {
        self.0.read_message(second, &mut []).map_err(explain)?;
        Ok(agreement(&mut self.0))
    }
}
