//! Verifies the server's certificate as libpq does.
//!
//! rustls applies the rules of the web. It rejects the certificates that the commands in PostgreSQL's manual create:
//! those of X.509 version 1, those marked as an authority, and those that have the host name only as their common name.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, TrustAnchor, UnixTime},
    server::ParsedCertificate,
};
use x509_cert::{
    Certificate,
    der::{
        Decode, Encode,
        oid::{AssociatedOid, ObjectIdentifier, db::rfc4519::COMMON_NAME},
    },
    ext::pkix::{
        AuthorityKeyIdentifier, BasicConstraints, KeyUsage, NameConstraints, SubjectAltName, SubjectKeyIdentifier,
        name::GeneralName,
    },
    spki::AlgorithmIdentifierOwned,
};

/// The extensions that do not restrict the use of a server's certificate.
const UNRESTRICTIVE_EXTENSIONS: [ObjectIdentifier; 4] =
    [AuthorityKeyIdentifier::OID, BasicConstraints::OID, SubjectAltName::OID, SubjectKeyIdentifier::OID];

/// The contents of `sslrootcert`.
#[derive(Debug)]
pub struct RootCertificates(Vec<(TrustAnchor<'static>, Certificate)>);

impl RootCertificates {
    /// Fails if one of `encoded_certificates` is malformed.
    pub fn new(encoded_certificates: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        encoded_certificates.iter().try_for_each(|encoded| store.add(encoded.clone()))?;
        // A bundle can have a root that only rustls can parse. That one cannot be checked, and is not trusted.
        let roots = store.roots.into_iter().zip(&encoded_certificates);
        Ok(Self(roots.filter_map(|(anchor, encoded)| Some((anchor, parse_certificate(encoded).ok()?))).collect()))
    }

    /// Returns the roots that may issue certificates at `now`. rustls checks nothing about a root.
    fn iter_issuers(&self, now: UnixTime) -> impl Iterator<Item = &(TrustAnchor<'static>, Certificate)> {
        self.0.iter().filter(move |(_, root)| is_valid_at(root, now) && is_authority(root))
    }

    fn build_issuer_store(&self, now: UnixTime) -> RootCertStore {
        self.iter_issuers(now).map(|(anchor, _)| anchor.clone()).collect()
    }

    /// Whether `certificate` is valid at `now`, and is one of the roots or is signed directly by one.
    fn trusts_directly(&self, certificate: &Certificate, now: UnixTime, algorithms: WebPkiSupportedAlgorithms) -> bool {
        let content = certificate.tbs_certificate();
        let is_unrestricted = content
            .extensions()
            .into_iter()
            .flatten()
            .all(|extension| UNRESTRICTIVE_EXTENSIONS.contains(&extension.extn_id));
        let is_issuer = |root: &Certificate| {
            let mut candidates = algorithms.all.iter().copied();
            root.tbs_certificate().subject() == content.issuer()
                && !has_name_constraints(root)
                && content.to_der().is_ok_and(|message| {
                    candidates.any(|algorithm| {
                        is_same_algorithm(content.signature(), &algorithm.signature_alg_id())
                            && is_signed_by(root, algorithm, &message, certificate.signature().raw_bytes())
                    })
                })
        };
        let is_pinned = self.0.iter().any(|(_, root)| root == certificate);
        is_valid_at(certificate, now)
            && (is_pinned || is_unrestricted && self.iter_issuers(now).any(|(_, root)| is_issuer(root)))
    }

    /// Whether a root or one of `intermediates` may limit the names for which certificates are issued.
    fn may_constrain_names(&self, intermediates: &[CertificateDer<'_>]) -> bool {
        let is_unconstrained = |encoded| parse_certificate(encoded).is_ok_and(|parsed| !has_name_constraints(&parsed));
        self.0.iter().any(|(_, root)| has_name_constraints(root)) || !intermediates.iter().all(is_unconstrained)
    }
}

/// Applies the rules of rustls, and then those of libpq to a certificate that rustls rejects.
#[derive(Debug)]
pub struct CertificateVerifier {
    /// With `None`, any certificate is accepted.
    pub roots: Option<RootCertificates>,
    /// Whether the certificate must be for the host name.
    pub verifies_name: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl CertificateVerifier {
    /// Verifies a TLS 1.2 handshake with the key of a certificate that rustls cannot parse.
    fn verify_handshake_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let certificate = parse_certificate(certificate)?;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut candidates = schemes.flat_map(|(_, algorithms)| algorithms.iter().copied());
        let is_valid = candidates.any(|algorithm| is_signed_by(&certificate, algorithm, message, signed.signature()));
        is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        // rustls ignores key usage.
        if !permits_server_use(end_entity) {
            return Err(CertificateError::InvalidPurpose.into());
        }
        let may_issue = |encoded: &&CertificateDer<'_>| parse_certificate(encoded).is_ok_and(|it| is_authority(&it));
        let intermediates = &Vec::from_iter(intermediates.iter().filter(may_issue).cloned());
        let web_certificate = ParsedCertificate::try_from(end_entity);
        let chain_result = web_certificate.as_ref().map_err(Clone::clone).and_then(|certificate| {
            verify_server_cert_signed_by_trust_anchor(
                certificate,
                &roots.build_issuer_store(now),
                intermediates,
                now,
                self.algorithms.all,
            )
        });
        if chain_result.is_err() && !roots.trusts_directly(&parse_certificate(end_entity)?, now, self.algorithms) {
            chain_result?;
        }
        if self.verifies_name {
            let name_result = web_certificate.map_or(Err(CertificateError::NotValidForName.into()), |certificate| {
                verify_server_name(&certificate, server_name)
            });
            // rustls has applied name constraints to the alternative names only.
            if name_result.is_err()
                && (roots.may_constrain_names(intermediates)
                    || !matches_common_name(&parse_certificate(end_entity)?, server_name))
            {
                name_result?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match ParsedCertificate::try_from(certificate) {
            Ok(_) => crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms),
            Err(_) => self.verify_handshake_signature(message, certificate, signed),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match ParsedCertificate::try_from(certificate) {
            Ok(_) => crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms),
            Err(_) => {
                let key = parse_certificate(certificate)?.tbs_certificate().subject_public_key_info().to_der();
                let key = key.map_err(|_| CertificateError::BadEncoding)?;
                crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
            }
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse_certificate(encoded: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::from_der(encoded).map_err(|_| CertificateError::BadEncoding.into())
}

fn is_valid_at(certificate: &Certificate, now: UnixTime) -> bool {
    let validity = certificate.tbs_certificate().validity();
    let [start, end] = [validity.not_before, validity.not_after].map(|time| time.to_unix_duration().as_secs());
    (start..=end).contains(&now.as_secs())
}

/// False if the key usage of `encoded` excludes every use that OpenSSL accepts of a TLS server.
fn permits_server_use(encoded: &CertificateDer<'_>) -> bool {
    let usage =
        parse_certificate(encoded).ok().and_then(|parsed| parsed.tbs_certificate().get_extension::<KeyUsage>().ok()?);
    usage.is_none_or(|(_, usage)| usage.digital_signature() || usage.key_encipherment() || usage.key_agreement())
}

/// Whether `issuer` may sign certificates. As in OpenSSL, a self-signed one without any extension may.
fn is_authority(issuer: &Certificate) -> bool {
    let content = issuer.tbs_certificate();
    let (Ok(constraints), Ok(usage)) =
        (content.get_extension::<BasicConstraints>(), content.get_extension::<KeyUsage>())
    else {
        return false;
    };
    let is_version_1_root = content.extensions().is_none() && content.subject() == content.issuer();
    let is_marked = constraints.map_or(usage.is_some() || is_version_1_root, |(_, constraints)| constraints.ca);
    is_marked && usage.is_none_or(|(_, usage)| usage.key_cert_sign())
}

fn has_name_constraints(certificate: &Certificate) -> bool {
    certificate.tbs_certificate().filter_extensions::<NameConstraints>().next().is_some()
}

/// Whether `signature` of `message` was made with the key of `signer`.
fn is_signed_by(
    signer: &Certificate,
    algorithm: &dyn SignatureVerificationAlgorithm,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.tbs_certificate().subject_public_key_info();
    is_same_algorithm(&key.algorithm, &algorithm.public_key_alg_id())
        && algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
}

/// `encoded_fields` is rustls's form of an identifier: DER without the header of the outer sequence.
fn is_same_algorithm(identifier: &AlgorithmIdentifierOwned, encoded_fields: &[u8]) -> bool {
    identifier.to_der().is_ok_and(|encoded| encoded.get(2..) == Some(encoded_fields))
}

/// The common name counts only if `certificate` has no alternative name of the same kind as `server_name`.
fn matches_common_name(certificate: &Certificate, server_name: &ServerName<'_>) -> bool {
    let content = certificate.tbs_certificate();
    let is_address = matches!(server_name, ServerName::IpAddress(_));
    let is_same_kind = |name: &GeneralName| match name {
        GeneralName::IpAddress(_) => is_address,
        GeneralName::DnsName(_) => !is_address,
        _ => false,
    };
    let Ok(alternative_names) = content.get_extension::<SubjectAltName>() else { return false };
    if alternative_names.is_some_and(|(_, names)| names.0.iter().any(is_same_kind)) {
        return false;
    }
    let mut attributes = content.subject().iter();
    let Some(common_name) = attributes.find(|attribute| attribute.oid == COMMON_NAME) else { return false };
    let (pattern, host) = (common_name.value.value(), server_name.to_str());
    match (pattern.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((_, host_domain))) if !is_address => domain.eq_ignore_ascii_case(host_domain.as_bytes()),
        _ => pattern.eq_ignore_ascii_case(host.as_bytes()),
    }
}
