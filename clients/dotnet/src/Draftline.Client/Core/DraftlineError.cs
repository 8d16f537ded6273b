namespace Draftline.Client;

/// <summary>Why a call failed.</summary>
public enum DraftlineError
{
    /// <summary>A fault of the server, or an answer that is not from draftline.</summary>
    Internal,

    /// <summary>The server refused the request. The message names the field and what it allows.</summary>
    InvalidRequest,

    /// <summary>The server refused the token, or TLS failed here, as for a server that is not trusted.</summary>
    Unauthenticated,

    /// <summary>The queue is full.</summary>
    Overloaded,

    /// <summary>
    /// The server is loading, draining or out of reach, or the connection broke. A server that refuses the
    /// client's certificate only closes the connection, so that is here too.
    /// </summary>
    Unavailable,
}
